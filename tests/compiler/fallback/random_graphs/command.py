"""The command that checks a range of one family's graphs, in worker processes."""

import argparse
import multiprocessing
import os
import queue
import signal
import sys
import time
import traceback
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor, as_completed, wait

import torch

from tests.compiler.fallback.random_graphs.check import Outcome, check, smallest_failure

_PROGRESS_EVERY = 100  # graphs


class Worker:
    """A process that is replaced after a crash, a hang, or a failure that may have left its GPU unusable."""

    def __init__(self, family, device, timeout):
        self._family, self._device, self._timeout, self._pool = family, device, timeout, None

    def check(self, seeds):
        if self._pool is None:
            self._pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), torch.set_num_threads, (1,))
            self._pid = self._pool.submit(os.getpid).result()
        future = self._pool.submit(check, seeds, family=self._family, device=self._device)
        if wait([future], self._timeout).not_done:
            problem = f"no result in {self._timeout} s"
        elif error := future.exception():
            problem = "".join(traceback.format_exception(error.__cause__ or error))[-1500:]
        else:
            if future.result().failures and self._device != "emulator":
                self.stop()
            return future.result()
        if not future.done():
            os.kill(self._pid, signal.SIGKILL)
        self.stop()
        return Outcome({seeds[0]: problem if len(seeds) == 1 else f"with the seeds up to {seeds[-1]}: {problem}"})

    def stop(self):
        if self._pool is not None:
            self._pool.shutdown()
            self._pool = None


def outcomes(batches, family, device="emulator", jobs=1, timeout=600):
    """Each batch of seeds with its outcome, as they finish."""
    workers, idle = [Worker(family, device, timeout) for _ in range(jobs)], queue.SimpleQueue()
    for worker in workers:
        idle.put(worker)

    def run(seeds):
        worker = idle.get()
        try:
            return seeds, worker.check(seeds)
        finally:
            idle.put(worker)

    threads = ThreadPoolExecutor(jobs)
    try:
        for future in as_completed([threads.submit(run, seeds) for seeds in batches]):
            yield future.result()
    finally:
        threads.shutdown(cancel_futures=True)
        for worker in workers:
            worker.stop()


def _arguments(family, description):
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("first", type=int)
    parser.add_argument("stop", type=int, nargs="?", help="the seed after the last")
    parser.add_argument("--jobs", type=int, default=1, help="worker processes (default: 1)")
    parser.add_argument(
        "--device",
        choices=("emulator", "gpu"),
        default="emulator",
        help="gpu compiles every graph for this machine's GPU, and runs it there twice",
    )
    parser.add_argument("--timeout", type=int, default=600, help="seconds for one library (default: 600)")
    parser.set_defaults(together=family.together)
    if family.together > 1:
        parser.add_argument("--together", type=int, help=f"graphs in each library (default: {family.together})")
    return parser.parse_args()


def main(family, description):
    args, total, done, start = _arguments(family, description), Outcome(), 0, time.monotonic()
    seeds = range(args.first, args.stop or args.first + 1)
    batches = [seeds[first : first + args.together] for first in range(0, len(seeds), args.together)]
    for batch, outcome in outcomes(batches, family, args.device, args.jobs, args.timeout):
        total.take_in(outcome)
        for seed, failure in outcome.failures.items():
            print(f"seed {seed}: {failure}", flush=True)
            if not args.stop:
                print(smallest_failure(seed, family, args.device))
        done += len(batch)
        if done % _PROGRESS_EVERY < len(batch):
            print(f"{done} graphs, {len(total.failures)} failed, {time.monotonic() - start:.0f} s", file=sys.stderr)
    counts = total.counts
    counts["elements compared"] = counts["elements"] - counts["undecided"]
    counts["elements skipped, since rounding decides them"] = counts.pop("undecided", 0)
    for name, count in sorted(counts.items()):
        print(f"{count:>12,}  {name}")
    print(f"{len(total.failures)} of {len(seeds)} graphs failed", *sorted(total.failures))
    return bool(total.failures)
