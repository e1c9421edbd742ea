"""How long a log of 100,000 records takes to open and answer its first lookup: `python -m benchmarks.log_speed`."""

import random
import tempfile
import time
from pathlib import Path

from tcsched._cuda.gpus import resolve_gpu
from tcsched._kernels.configs.space import legal_configs
from tcsched._search.log.append import append_records
from tcsched._search.log.record import MEASURED, OK, Record, now
from tcsched._search.strategy.choice import choose
from tcsched._workloads.spec import as_workload

RECORDS = 100_000
TARGET_SECONDS = 2.0
GPU = resolve_gpu("a100")
VERSIONS = {"tcsched": "0.1.0", "tvm": "0.27.0.post1", "nvrtc": "13.0.88", "device": "made up", "driver": "13.0"}


def spec(index: int) -> str:
    return f"dense:m={4096 + index},n=4096,k=4096,epilogue=bias+relu"


def write_log(path: Path, workloads: int) -> None:
    """Records with every field filled. Their times are random numbers."""
    generator, date = random.Random(0), now()
    configs = legal_configs(as_workload(spec(0)), GPU)

    def record(index: int) -> Record:
        config, seconds = generator.choice(configs), round(generator.uniform(1e-4, 1e-3), 8)
        place = (spec(index % workloads), GPU.name, GPU.arch)
        return Record(
            *place, config, 1, generator.randbytes(32).hex(), MEASURED, OK, seconds, 0.01, 50, None, date, VERSIONS
        )

    append_records(path, map(record, range(RECORDS)))


def main() -> int:
    slowest = 0.0
    for workloads in (100, 3_000, RECORDS):
        with tempfile.TemporaryDirectory() as folder:
            write_log(path := Path(folder, "log.jsonl"), workloads)
            wall, cpu = time.perf_counter(), time.process_time()
            choice = choose(as_workload(spec(0)), GPU, path)
            wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
            assert choice.origin == MEASURED
            size = f"{RECORDS:,} records of {workloads:,} workloads, {path.stat().st_size / 1e6:.0f} MB"
            print(f"{size}: {wall:.2f} s, {cpu:.2f} s of CPU (target: under {TARGET_SECONDS:.0f} s)")
        slowest = max(slowest, cpu)
    return int(slowest >= TARGET_SECONDS)


if __name__ == "__main__":
    raise SystemExit(main())
