"""Coverage-guided fuzzing of the parsers that we wrote: `python -m tests.fuzz --help`, or `make fuzz`."""

import argparse
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["vnodeslice", "vnodeslice_server", "jsonpatch", "jsonpointer"]):
    from tests.fuzz.targets import TARGETS

# Coverage cannot see inside libyaml and the json module, so the mutator gets a dictionary of their tokens.
_WORDS = r"""
null true false [] {} "" 0 -1 1.0 1e308 1e-7 9223372036854775808 \u0000 \u2028 \u0085 \ud800 \ufeff
\n ~0 ~1 /- /0 &a *a <<: !!binary !!int !!float !!str !!null --- ... %TAG 0x 0o .inf |- >+
"metadata" "spec" "status" "labels" "annotations" "finalizers" "ownerReferences" "managedFields" "uid" "name"
"fieldsV1" "f:spec" "k:{}" "v:1" "i:0" "." "$patch" "replace" "delete" "merge" "$retainKeys" $setElementOrder/
$deleteFromPrimitiveList/ "op" "path" "from" "value" "add" "remove" "move" "copy" "test" in notin != ==
"""


def _fuzz(name, folder, seconds, seed):
    """Fuzz one target. This does not return, because libFuzzer ends the process."""
    corpus, words = folder / name, folder / "words"
    corpus.mkdir(exist_ok=True)
    for number, data in enumerate(TARGETS[name].seeds):
        (corpus / f"seed-{number}").write_bytes(data)
    words.write_text("".join('"' + "".join(f"\\x{ord(c):02x}" for c in w) + '"\n' for w in _WORDS.split()))
    flags = {"max_total_time": seconds, "seed": seed, "dict": words, "artifact_prefix": f"{folder}/{name}-"}
    flags |= {"timeout": 20, "max_len": 2048, "print_final_stats": 1}
    atheris.Setup([name, *(f"-{flag}={value}" for flag, value in flags.items()), str(corpus)], TARGETS[name])
    atheris.Fuzz()


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz", description=__doc__.partition(":")[0])
    parser.add_argument("--seconds", type=int, default=120, help="for each target")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--only", nargs="+", choices=TARGETS, metavar="TARGET", help="of: %(choices)s")
    parser.add_argument("--child-in", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.seconds < 1 or options.seed < 1:
        parser.error("--seconds and --seed must be at least 1")
    if options.child_in:
        _fuzz(options.only[0], options.child_in, options.seconds, options.seed)
    os.nice(10)
    folder, failed = Path(tempfile.mkdtemp(prefix="vnodeslice-fuzz-")), False
    print(f"Logs, and any input that fails, are in {folder}", flush=True)
    for name in options.only or TARGETS:
        own = [
            f"--seconds={options.seconds}",
            f"--seed={options.seed}",
            f"--child-in={folder}",
            "--only",
            name,
        ]
        log = folder / f"{name}.log"
        with log.open("wb") as file:
            status = subprocess.call([sys.executable, "-m", "tests.fuzz", *own], stdout=file, stderr=file)
        runs = sum(map(int, re.findall(rb"number_of_executed_units: (\d+)", log.read_bytes())))
        failed |= status != 0
        print(f"{name:22} {runs:12,} inputs  {f'FAILED: see {log}' if status else 'ok'}", flush=True)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
