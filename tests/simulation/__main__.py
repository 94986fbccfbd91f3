"""`python -m tests.simulation FIRST COUNT` runs that many seeds on all cores, and fails if any does."""

import argparse
import multiprocessing
import sys
import time
import traceback
from collections import Counter

from tests.simulation.run import Run

_CHUNK = 100


def run_seeds(seeds):
    totals, failures = Counter(), []
    for seed in seeds:
        try:
            run = Run(seed)
            verdict = run.verdict()
        except Exception:
            failures.append(f"seed {seed}: {traceback.format_exc()}")
            continue
        failures += [f"seed {seed}: {finding}" for finding in verdict.findings[:1]]
        failures += [f"seed {seed}: {problem}" for problem in run.problems]
        totals.update(
            {
                "faults": run.faults.total(),
                "poison deaths": len(run.poisoned_at),
                "works": len(run.works),
                "handoffs": len(verdict.handoffs),
                "woke late": len(verdict.woke_late),
            }
        )
    return totals + Counter(seeds=len(seeds), failed=len(failures)), failures


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("first", type=int)
    parser.add_argument("count", type=int)
    parser.add_argument("--processes", type=int)
    arguments = parser.parse_args()
    seeds, began, totals = (
        range(arguments.first, arguments.first + arguments.count),
        time.monotonic(),
        Counter(),
    )
    with multiprocessing.Pool(arguments.processes) as pool:
        for counted, failures in pool.imap(
            run_seeds, (seeds[at : at + _CHUNK] for at in range(0, len(seeds), _CHUNK))
        ):
            totals += counted
            print(*failures, sep="\n", end="\n" if failures else "", flush=True)
            if totals["seeds"] % (50 * _CHUNK) == 0 or totals["seeds"] == len(seeds):
                figures = ", ".join(
                    f"{totals[name]:,} {name}"
                    for name in (
                        "seeds",
                        "failed",
                        "faults",
                        "works",
                        "handoffs",
                        "woke late",
                        "poison deaths",
                    )
                )
                print(f"{time.monotonic() - began:.0f} s: {figures}", flush=True)
    sys.exit(1 if totals["failed"] else 0)


if __name__ == "__main__":
    main()
