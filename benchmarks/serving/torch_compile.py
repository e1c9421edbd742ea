"""ResNet-50 and MiniLM in float16 through `torch.compile(fullgraph=True)`, at two shapes, against eager PyTorch.

    python -m benchmarks.serving.torch_compile [ResNet-50] [MiniLM]

It runs in the emulator, and exits 1 if an output disagrees, a graph is left to PyTorch, or under 99% of a library's
multiply-accumulates are on tensor cores.
"""

import argparse
import logging
import logging.handlers
import sys
from collections.abc import Callable
from typing import Any

import torch
import transformers

from benchmarks.export_models import RESNET, images, sentences
from tcsched._runtime.model.agreement import compare

TOLERANCE, LEAST_SHARE = 1e-2, 0.99  # the first is that of `compile --check` for float16
Inputs = dict[str, torch.Tensor]


def _resnet() -> tuple[Any, list[Inputs]]:
    pixels = torch.from_numpy(images(RESNET, 3)).half()
    model = transformers.AutoModelForImageClassification.from_pretrained(RESNET, dtype="float16")
    return model, [{"pixel_values": each.contiguous()} for each in (pixels[:1], pixels[1:, :, 32:128, 48:176])]


def _minilm() -> tuple[Any, list[Inputs]]:
    model = transformers.AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2", dtype="float16")
    batches = sentences(1, 16), sentences(3, 41)
    return model, [{name: torch.from_numpy(array) for name, array in batch.items()} for batch in batches]


MODELS: dict[str, Callable[[], tuple[Any, list[Inputs]]]] = {"ResNet-50": _resnet, "MiniLM": _minilm}


def run(name: str) -> dict[str, Any]:
    model, calls = MODELS[name]()
    logger, log = logging.getLogger("tcsched"), logging.handlers.BufferingHandler(sys.maxsize)
    logger.addHandler(log)
    logger.setLevel(logging.INFO)
    torch.compiler.reset()
    compiled = torch.compile(model.eval(), backend="tcsched", fullgraph=True, options={"device": "emulator"})
    with torch.no_grad():
        pairs = [(compiled(**inputs), model(**inputs)) for inputs in calls]
    logger.removeHandler(log)
    agreements = [
        compare(key, found[key].numpy(), wanted[key].numpy(), TOLERANCE) for found, wanted in pairs for key in wanted
    ]
    return {
        "shapes": [tuple(next(iter(inputs.values())).shape) for inputs in calls],
        "agrees": all(each.ok for each in agreements),
        "relative errors": [float(f"{each.relative_error or 0:.1e}") for each in agreements],
        "left to PyTorch": [record.getMessage() for record in log.buffer if record.levelno >= logging.WARNING],
        "tensor-core shares": [
            record.report["tensor_core_share"] for record in log.buffer if hasattr(record, "report")
        ],
    }


def passes(figures: dict[str, Any]) -> bool:
    share = min(figures["tensor-core shares"], default=0)
    return figures["agrees"] and not figures["left to PyTorch"] and share >= LEAST_SHARE


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="MODEL")
    names, passed = parser.parse_args().names or list(MODELS), True
    if not set(names) <= set(MODELS):
        parser.error(f"choose from: {', '.join(MODELS)}.")
    for name in names:
        figures = run(name)
        print(f"{name}: " + "; ".join(f"{what} {value}" for what, value in figures.items()), flush=True)
        passed &= passes(figures)
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
