"""Checks a range of random graphs, and counts the schedules that they reach.

python -m tests.fallback.random_graphs 0 2000
python -m tests.fallback.random_graphs 137      # one graph, cut down to the part that fails
"""

import argparse
import sys
import time

from tests.fallback.random_graphs.check import Outcome, check, smallest_failure


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("first", type=int)
    parser.add_argument("stop", type=int, nargs="?", help="the seed after the last")
    parser.add_argument("--together", type=int, default=10, help="graphs in each library (default: 10)")
    args = parser.parse_args()
    seeds, total = range(args.first, args.stop or args.first + 1), Outcome()
    for start in range(0, len(seeds), args.together):
        batch = seeds[start : start + args.together]
        outcome = check(batch)
        total.take_in(outcome)
        for seed, failure in outcome.failures.items():
            print(f"seed {seed}: {failure if args.stop else smallest_failure(seed)}", flush=True)
        print(
            f"up to {batch[-1]}: {len(total.failures)} failed, {time.process_time():.0f} s", file=sys.stderr, flush=True
        )
    for name, count in sorted(total.counts.items()):
        print(f"{count:>12,}  {name}")
    print(f"{len(total.failures)} of {len(seeds)} graphs failed")
    return bool(total.failures)


if __name__ == "__main__":
    sys.exit(main())
