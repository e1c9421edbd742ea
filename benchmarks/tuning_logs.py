"""Rebuilds the shipped logs: `python -m benchmarks.tuning_logs [--gpu G]... [--model M]...`.

Estimates are made afresh, each config being compiled and checked in the emulator. Measured records are kept.
"""

import argparse
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from benchmarks.export_models import model_path
from tcsched._base.files import write_text
from tcsched._cuda.gpus import Gpu, resolve_gpu
from tcsched._search.log.read import SHIPPED_LOGS, read_log
from tcsched._search.log.record import MEASURED, Record
from tcsched._search.strategy.registry import shortlist
from tcsched._search.tuner.loop import Budget
from tcsched._search.tuner.runners import emulator_runner
from tcsched._search.tuner.session import Group, TuningFailed, run_session
from tcsched._tools.targets import ModelOptions, workloads_of

GPUS = ("t4", "a100", "rtx4090", "h100", "b200")
TRIALS = 2


def resnet50(gpu: Gpu) -> Group:
    return workloads_of(model_path("resnet50_float16_b1.onnx"), gpu)


def minilm(gpu: Gpu) -> Group:
    found = []
    for tokens in (64, 128):
        shapes = dict.fromkeys(("input_ids", "attention_mask", "token_type_ids"), (1, tokens))
        found += workloads_of(model_path("minilm.onnx"), gpu, ModelOptions(shapes, cast="float16"))
    return found


def suites(*names: str) -> Callable[[Gpu], Group]:
    return lambda gpu: [pair for name in names for pair in workloads_of(name, gpu) if shortlist(pair[0], gpu).open]


MODELS = {
    "resnet50": resnet50,
    "minilm": minilm,
    "bert-base": suites("bert-base", "bert-base-batch32"),
    "attention": suites("attention"),
}


def estimated_records(workloads: Group, gpu: Gpu) -> list[Record]:
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "log.jsonl")
        try:
            run_session([workloads], gpu, log, emulator_runner(), Budget(TRIALS))
        except TuningFailed as error:
            # With no limit on trials, the tuner goes on until a config passes.
            without_config = {row["workload"] for row in error.report["workloads"] if row["config"] is None}
            again = [pair for pair in workloads if str(pair[0]) in without_config]
            run_session([again], gpu, log, emulator_runner(), Budget())
        return read_log(log).records


def rewrite(path: Path, fresh: Sequence[Record], *, keep_others: bool) -> None:
    """`keep_others` keeps the estimates of the workloads that were not tuned this time."""
    tuned = {record.workload for record in fresh}
    old = read_log(path).records if path.exists() else []
    kept = [record for record in old if record.origin == MEASURED or (keep_others and record.workload not in tuned)]
    records = kept + sorted(fresh, key=lambda record: (record.workload, record.seconds or 0))
    write_text(path, "".join(f"{record.to_line()}\n" for record in records))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpu", action="append", choices=GPUS)
    parser.add_argument("--model", action="append", choices=list(MODELS))
    parser.add_argument("--out", type=Path, default=SHIPPED_LOGS.resolve(), help="the folder of logs")
    options = parser.parse_args()
    gpus = [resolve_gpu(name) for name in options.gpu or GPUS]
    options.out.mkdir(parents=True, exist_ok=True)
    for gpu in gpus:
        started = time.monotonic()
        workloads = list(dict(pair for name in options.model or MODELS for pair in MODELS[name](gpu)).items())
        records = estimated_records(workloads, gpu)
        rewrite(options.out / f"{gpu}.jsonl", records, keep_others=bool(options.model))
        failed = sum(record.seconds is None for record in records)
        elapsed = time.monotonic() - started
        print(
            f"{gpu}: {len(records)} estimated records of {len(workloads)} workloads, {failed} failed, {elapsed:.0f} s"
        )


if __name__ == "__main__":
    main()
