"""Lists every fallback kernel of five models, with its traffic to global memory, beside stock dlight's for that work.

    python -m benchmarks.fallback [MODEL ...] [--gpu a100] [--json]

The figures are the emulator's counts, not times. It exits 1 if a kernel on aligned shapes misses a target.
"""

import argparse
import json
import math
import sys
from typing import Any

import numpy as np

from benchmarks.export_models import model_path
from benchmarks.fallback.ours import Part, fallback_parts, traffic_of
from benchmarks.fallback.stock import stock_traffic
from benchmarks.fallback.traffic import Traffic
from tcsched._compiler.fallback.cuda.memory import VECTOR_BYTES
from tcsched._compiler.frontend.load import load_model
from tcsched._cuda.gpus import Gpu, resolve_gpu

_TOKENS = dict.fromkeys(("input_ids", "attention_mask", "token_type_ids"), "1x128")
MODELS: dict[str, tuple[str, dict[str, Any]]] = {
    "resnet50": ("resnet50_float16_b1.onnx", {}),
    "mobilenetv2": ("mobilenetv2_float16_b1.pt2", {}),
    "convnext": ("convnext_float16_b1.pt2", {}),
    "unet": ("unet_float16_b1.pt2", {}),
    "minilm": ("minilm.onnx", {"shapes": _TOKENS, "cast": "float16"}),
}
LEAST_SECTOR_USE, MOST_OVER_LEAST = 0.9, 1.1
_HEADINGS = ("launches", "× least", "sectors", "B/instr")


def missed_targets(part: Part, traffic: Traffic) -> list[str]:
    operators = " ".join(name for launch in part.launches for name in launch.operators)
    # These read an element more than once by their nature.
    rereads = len(part.launches) > 1 or part.launches[0].schedule in ("gemm", "window")
    rereads |= any(word in operators for word in ("resize", "take", "gather"))
    misses = {
        "width": traffic.narrow > 0,
        "sectors": traffic.sector_use < LEAST_SECTOR_USE,
        "bytes": not rereads and traffic.moved > MOST_OVER_LEAST * part.least_bytes,
    }
    return [name for name, is_missed in misses.items() if is_missed]


def is_aligned(part: Part) -> bool:
    """Whether the rows of every tensor are whole vectors."""
    rows = [([size for size in shape if size > 1], np.dtype(dtype).itemsize) for shape, dtype in part.tensors]
    return all(sizes[-1] * itemsize % VECTOR_BYTES == 0 for sizes, itemsize in rows if sizes)


def _figures(traffic: Traffic | None, least: int) -> dict[str, float] | None:
    return traffic and {
        "launches": traffic.launches,
        "over_least": traffic.moved / least,
        "sector_use": traffic.sector_use,
        "bytes_per_instruction": traffic.bytes_per_instruction,
    }


def rows_of(model: str, gpu: Gpu) -> list[dict[str, Any]]:
    """One for each distinct kernel, and last one for the whole model."""
    file, options = MODELS[model]
    parts, kernels = fallback_parts(load_model(model_path(file), **options), gpu)
    rows, measured = [], []
    for part in parts:
        ours = sum((traffic_of(kernels[launch.name], gpu) for launch in part.launches), Traffic())
        stock = stock_traffic(part.mod, gpu)
        measured += [(part.least_bytes, ours, stock)] * part.count
        shape, dtype = max(part.tensors, key=lambda tensor: math.prod(tensor[0]))
        operators = dict.fromkeys(name.removeprefix("nn.") for launch in part.launches for name in launch.operators)
        rows.append(
            {
                "kernel": f"{part.launches[0].schedule}: {'+'.join(operators)}",
                "largest_tensor": f"{dtype}{shape}".replace(" ", ""),
                "count": part.count,
                "least_bytes": part.least_bytes,
                "ours": _figures(ours, part.least_bytes),
                "dlight": _figures(stock, part.least_bytes),
                "aligned": is_aligned(part),
                "misses": missed_targets(part, ours),
            }
        )
    leasts, ours_each, stock_each = zip(*measured, strict=True)
    totals = [None if None in each else sum(each, Traffic()) for each in (ours_each, stock_each)]
    figures = dict(zip(("ours", "dlight"), (_figures(total, sum(leasts)) for total in totals), strict=True))
    return [*rows, {"kernel": "all", "count": len(measured), "least_bytes": sum(leasts), **figures}]


def _cells(figures: dict[str, float] | None) -> str:
    if figures is None:
        return f"{'fails':>36}"
    return "{launches:9}{over_least:9.2f}{sector_use:9.0%}{bytes_per_instruction:9.1f}".format(**figures)


def show(model: str, rows: list[dict[str, Any]]) -> None:
    headings = "".join(f"{heading:>9}" for heading in _HEADINGS)
    print(f"\n{model:15}{'tcsched':>36}  {'dlight':>36}\n{'count':>5}{'least KB':>10}{headings}  {headings}")
    for row in rows:
        note = (
            f"  misses {', '.join(row['misses'])}{'' if row['aligned'] else ' (not aligned)'}"
            if row.get("misses")
            else ""
        )
        print(
            f"{row['count']:5}{row['least_bytes'] / 1000:10.0f}{_cells(row['ours'])}  {_cells(row['dlight'])}  "
            f"{row['kernel']} {row.get('largest_tensor', '')}{note}",
            flush=True,
        )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"default: all of {', '.join(MODELS)}")
    parser.add_argument("--gpu", default="a100")
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    if strangers := [name for name in args.models if name not in MODELS]:
        parser.error(f"unknown model {strangers[0]!r}. Choose from: {', '.join(MODELS)}.")
    results = {}
    for model in args.models or MODELS:
        results[model] = rows_of(model, resolve_gpu(args.gpu))
        if not args.json:
            show(model, results[model])
    if args.json:
        print(json.dumps(results, indent=1))
    return any(row.get("aligned") and row["misses"] for rows in results.values() for row in rows)


if __name__ == "__main__":
    sys.exit(main())
