"""BERT-base and ResNet-50 in float16 on an A100, through `tcsched bench`, beside published times.

    python -m benchmarks.serving.latency [--log tuned.jsonl] [--keep FOLDER]

It prints the table of docs/benchmarks.md. On an A100 our times are measured, and anywhere else estimated.
"""

import argparse
import tempfile
from pathlib import Path

import tcsched
from benchmarks.export_models import model_path
from tcsched._tools.bench.model.run import ModelBenchmark

BATCHES = (1, 8, 32)
# Milliseconds on an A100 in float16, at each batch size. docs/benchmarks.md names the sources.
PUBLISHED = {
    "bert": ("BERT-base, 128 tokens", "TensorRT", (0.62, 1.31, 3.85)),
    "resnet50": ("ResNet-50", "AITemplate", (0.58, 0.88, 2.40)),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--log", type=Path, help="a tuning log")
    parser.add_argument("--keep", type=Path, help="a folder to leave the libraries in")
    args = parser.parse_args()
    print("| Model | Batch | tcsched, ms | Of that, fallback | Launches | Weights + workspace, MB | Published, ms |")
    print("|---|---:|---|---:|---:|---:|---|")
    with tempfile.TemporaryDirectory() as folder:
        for name, (title, peer, times) in PUBLISHED.items():
            for batch, published in zip(BATCHES, times, strict=True):
                library = Path(args.keep or folder, f"{name}_b{batch}.so")
                tcsched.compile(model_path(f"{name}_float16_b{batch}.pt2"), "a100", library, log=args.log)
                results = ModelBenchmark(library, None, ()).run()
                whole = results.model
                cells = (
                    title,
                    batch,
                    f"{whole.seconds * 1e3:.2f}, {results.timing}",
                    f"{sum(row.share for row in results.ops if not row.config):.0%}",
                    whole.launches,
                    " + ".join(f"{nbytes / 1e6:.0f}" for nbytes in whole.memory.values()),
                    f"{peer} {published:.2f}",
                )
                print(f"| {' | '.join(map(str, cells))} |", flush=True)


if __name__ == "__main__":
    main()
