"""What a float32 model under `--cast float16` costs beside the same model after `.half()`. Times are estimates.

    python -m benchmarks.cast_cost [MODEL ...] [--gpu a100] [--batch 1] [--check] [--calls]

Each cell has the cast's figure, and then the half model's. It exits with 1 if the cast is more than 10% slower.
"""

import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click
import numpy as np
import torch
import transformers

import tcsched
from benchmarks.export_models import RESNET, classifier, images, next_token_model, prompt, sentences
from benchmarks.families.case import Case, Selected, exported_program
from benchmarks.families.encoders import MINILM
from benchmarks.families.text import SMOLLM2, CausalLm, tokens
from tcsched._tools.bench.model.run import ModelBenchmark

TOKENS, DECODER_LAYERS = 128, 4
MOST_SLOWDOWN = 1.1


def _minilm(batch: int) -> Case:
    inputs, model = sentences(batch, TOKENS), transformers.AutoModel.from_pretrained(MINILM, add_pooling_layer=False)
    return Case(Selected(model, list(inputs), ["last_hidden_state"]), [inputs])


def _resnet50(batch: int) -> Case:
    return Case(classifier(RESNET, "float32"), [{"pixels": images(RESNET, batch)}])


def _gpt2(batch: int) -> Case:
    return Case(next_token_model(DECODER_LAYERS), [{name: x.repeat(batch, 0) for name, x in prompt(TOKENS).items()}])


def _smollm2(batch: int) -> Case:
    ids = tokens(SMOLLM2, TOKENS).repeat(batch, 0)
    return Case(CausalLm(SMOLLM2, DECODER_LAYERS), [{"input_ids": ids, "attention_mask": np.ones_like(ids)}])


MODELS: dict[str, Callable[[int], Case]] = {
    "minilm": _minilm,
    "resnet50": _resnet50,
    "gpt2": _gpt2,
    "smollm2": _smollm2,
}


def figures(case: Case, dtype: str, gpu: str, library: Path, *, check: bool, calls: bool) -> dict[str, Any]:
    program, cast = exported_program(case, dtype), "float16" if dtype == "float32" else None
    inputs = dict(zip(program.graph_signature.user_inputs, case.runs[0].values(), strict=True))
    report = tcsched.compile(program, gpu, library, cast=cast, check=inputs if check and cast else False).report
    results = ModelBenchmark(library, gpu, {}).run()
    for row in sorted(results.ops, key=lambda row: row.position) if calls else ():
        click.echo(f"    {dtype} {row.seconds * 1e6:6.1f} µs  {row.workload}")
    return {
        "launches": report["launches"],
        "µs": round(results.model.seconds * 1e6),
        "library": round(library.stat().st_size / 1e6, 1),
    }


@click.command(help=__doc__)
@click.argument("names", nargs=-1, metavar="[MODEL]...", type=click.Choice(list(MODELS)))
@click.option("--gpu", default="a100", show_default=True)
@click.option("--batch", default=1, show_default=True)
@click.option("--check", is_flag=True, help="Compare the cast model with PyTorch, in the emulator.")
@click.option("--calls", is_flag=True, help="List every call of each model.")
def main(names: tuple[str, ...], gpu: str, batch: int, check: bool, calls: bool) -> None:
    click.echo("| Model | Launches | Estimate, µs | Library, MB |\n|---|---|---|---|")
    passed = []
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        for name in names or MODELS:
            case, library = MODELS[name](batch), Path(folder, "model.so")
            cast, half = (
                figures(case, each, gpu, library, check=check, calls=calls) for each in ("float32", "float16")
            )
            click.echo(f"| `{name}` | {' | '.join(f'{cast[key]:,} / {half[key]:,}' for key in cast)} |")
            passed.append(cast["µs"] <= MOST_SLOWDOWN * half["µs"])
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
