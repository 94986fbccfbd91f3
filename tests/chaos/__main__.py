"""Injects faults into real processes: `python -m tests.chaos --help`, or `make chaos`."""

import argparse
import asyncio
import functools
import itertools
import os
import shutil
import signal
import sys
import tempfile
from pathlib import Path

import uvloop

from tests.chaos import faults, solo_faults
from tests.chaos.control_plane import SANDBOX
from tests.chaos.run import Run
from vnodeslice_tools.errors import ToolError
from vnodeslice_tools.fleet.records import now
from vnodeslice_tools.sandbox import Sandbox, _binaries

_ROUND_SECONDS = 120
_ROUNDS_PER_OUTAGE = 2
_MINIMUM_PER_HOUR = {
    "faults": 300,
    "handoffs": 10_000,
    "members saturated by async handlers": 1,
    "members saturated by threaded handlers": 1,
    "handlers that held the GIL past the deadline": 1,
    "process pools in handlers": 1,
    "long handlers that a move waited for": 1,
    "poison objects held back": 1,
    "owned resources lost and restored": 2,
    "lost nodes that paused no healthy member": 2,
}


def _require_recent_etcd():
    need = (
        "the chaos run needs etcd 3.5.13 or later, because an older leader revokes healthy leases when it "
        "resumes. Set VNODESLICE_BINARIES to a folder that holds such an etcd and its etcdctl"
    )
    folder = Path(os.environ.get("VNODESLICE_BINARIES", "")).expanduser()
    if "VNODESLICE_BINARIES" not in os.environ or not (folder / "etcd").is_file():
        raise ToolError(need)
    if (version := _binaries.etcd_version(folder.absolute() / "etcd")) < (3, 5, 13):
        raise ToolError(f"{need}; {folder} holds {'.'.join(map(str, version))}")


def _shuffled_forever(kinds, rng):
    """Yield every kind of fault in a random order, and repeat forever."""
    while kinds:
        yield from rng.sample(kinds, len(kinds))


def _until(sequence, end):
    while now() < end and (fault := next(sequence, None)):
        yield fault


async def _rounds(run, seconds, chosen):
    members, network, plane, outages, solos = (
        (
            _shuffled_forever([fault for fault in kinds if fault in chosen], run.rng(f"order of {name}")),
            run.rng(name),
        )
        for name, kinds in [
            ("members", faults.MEMBER_FAULTS),
            ("network and clock", faults.NETWORK_AND_CLOCK_FAULTS),
            ("plane", faults.CONTROL_PLANE_FAULTS),
            ("outages", faults.OUTAGES),
            ("solos", faults.SOLO_FAULTS),
        ]
    )
    end = now() + seconds
    run.spare_some_processes()
    for number in itertools.count():
        round_end = min(end, now() + _ROUND_SECONDS)
        await run.run_round(
            *((_until(sequence, round_end), rng) for sequence, rng in (members, network, plane))
        )
        run.measure()
        if number % _ROUNDS_PER_OUTAGE == 0 and (fault := next(outages[0], None)):
            await run.outage(fault, outages[1])
        if number % _ROUNDS_PER_OUTAGE == 1 and (fault := next(solos[0], None)):
            await run.run_round(([fault], solos[1]))
        if now() >= end or len(run.violations) > 1000:
            break
        await run.plane.compact(await run.api_checker.caught_up(await run.plane.etcd_leader()))
    run.spared = []  # The last faults must reach every member and both servers.
    for fault, (_, rng) in ((solo_faults.poison_object, solos), (faults.roll_members, members)):
        if fault in chosen:
            await run.run_round(([fault], rng))
    if faults.outage_of_both_servers in chosen:
        await run.outage(faults.outage_of_both_servers, outages[1])


async def _main(sandbox, options):
    for number in (signal.SIGTERM, signal.SIGHUP):
        asyncio.get_running_loop().add_signal_handler(number, asyncio.current_task().cancel)
    chosen = [faults.BY_NAME[name] for name in options.only or faults.BY_NAME]
    async with Run(sandbox, options.seed, log=functools.partial(print, flush=True)) as run:
        await _rounds(run, 60 * options.minutes, chosen)
    return run


def _report(run, options):
    """Print the figures, and return the failures."""
    failures = list(run.violations)
    print(f"\nSeed {options.seed}, {options.minutes:g} minutes")
    figures = {
        **run.counts,
        **run.tally,
        "most members killed by one poison object": run.most_deaths,
        "slowest recovery, in seconds": round(run.slowest_recovery),
        "most slices handed to one member after an outage": run.largest_share,
        **dict(sorted(run.faults.items())),
    }
    for name, count in figures.items():
        print(f"{count:12,}  {name}")
    for text, flat in run.resources.trends():
        print(text)
        failures += [] if flat else [f"resource usage keeps growing: {text}"]
    if options.minutes >= 60 and not options.only:
        failures += [
            f"fewer than {n} {what}" for what, n in _MINIMUM_PER_HOUR.items() if figures.get(what, 0) < n
        ]
    print(f"{len(failures)} violations", *failures[:50], sep="\n")
    return failures


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.chaos", description=__doc__.partition(":")[0])
    parser.add_argument("--minutes", type=float, default=60)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument(
        "--only", nargs="+", choices=faults.BY_NAME, metavar="FAULT", help="any of: %(choices)s"
    )
    parser.add_argument(
        "--keep", action="store_true", help="keep logs and records even if there is no violation"
    )
    options = parser.parse_args()
    if not 0 < options.minutes <= 7 * 24 * 60:
        parser.error("--minutes must be above 0, and at most a week")
    if sys.platform != "linux":
        parser.error("the chaos run needs Linux, because it measures processes through /proc")
    _require_recent_etcd()
    directory = Path(tempfile.mkdtemp(prefix="vnodeslice-chaos-"))
    print(f"Logs and records are in {directory}", flush=True)
    try:
        with Sandbox.up(directory, end_with_caller=True, **SANDBOX) as sandbox:
            failures = _report(uvloop.run(_main(sandbox, options)), options)
    finally:
        shutil.rmtree(directory / "data", ignore_errors=True)
    if not failures and not options.keep:
        shutil.rmtree(directory)
    return 1 if failures else 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except ToolError as error:
        sys.exit(f"error: {error}")
    except (KeyboardInterrupt, asyncio.CancelledError):
        sys.exit("interrupted")
