"""Encoders that tutorials/calibrate_int8.py has quantized, beside the same models in float16.

    python -m benchmarks.int8_encoders [MODEL ...] [--gpu a100] [--layers 2] [--uint8] [--per-tensor] [--calls]

Each is compiled once, with a dynamic batch and length, and checked against onnxruntime on inputs that the calibration
has not seen. It exits with 1 if a dense is not int8, a layer takes more than 7 launches, the check fails, or int8 is
not estimated faster than float16 at batch 8 and 32.
"""

import logging
import sys
import tempfile
import warnings
from pathlib import Path

import click
import numpy as np
import onnxruntime
import transformers
from onnxruntime.quantization import QuantType

import tcsched
from benchmarks.export_models import BERT, TEXT, VIT, images
from benchmarks.families.case import Case, Inputs, Selected, export, exported_program
from benchmarks.families.encoders import MINILM
from benchmarks.transformer_launches import described, longest_layer
from tcsched._runtime.model.manifest import read_manifest
from tcsched._runtime.model.usage import launches_of
from tcsched._tools.bench.model.run import ModelBenchmark
from tutorials.calibrate_int8 import quantize

MODELS = {
    "bert": BERT,
    "minilm": MINILM,
    "distilbert": "distilbert/distilbert-base-uncased",
    "roberta": "FacebookAI/roberta-base",
    "vit": VIT,
}
BATCHES, FASTER_AT, TOKENS, MOST_LAUNCHES = (1, 8, 32), (8, 32), 128, 7
UNSEEN = [
    "My neighbour repairs old clocks, and sells them at the market on Sundays. He never haggles, but he often gives "
    "a discount to children.",
    "Where does the night train to Vienna stop?",
]
COLUMNS = (
    "Model",
    "Dense in int8",
    "Launches a layer",
    "Error from onnxruntime",
    "Error of quantizing",
    *(f"Batch {batch}: int8, float16, estimated ms" for batch in BATCHES),
    "Targets",
)


def case_and_samples(name: str, layers: int | None) -> tuple[Case, list[Inputs]]:
    """The case's one run is for the check, and the samples are for calibration."""
    options = {} if layers is None else {"num_hidden_layers": layers}
    model = transformers.AutoModel.from_pretrained(MODELS[name], **options)
    if name == "vit":
        *samples, unseen = ({"pixel_values": pair} for pair in np.split(images(VIT, 10), 5))
        axes = {0: "batch"}
    else:
        tokenizer, words = transformers.AutoTokenizer.from_pretrained(MODELS[name]), TEXT.split()
        passages = [" ".join(words[7 * index :][: 192 // (4 + index)]) for index in range(12)]
        *samples, unseen = (
            dict(tokenizer(texts, padding=True, return_tensors="np", return_token_type_ids=False))
            for texts in (passages[:4], passages[4:], UNSEEN)
        )
        axes = {0: "batch", 1: "length"}
    module = Selected(model, list(unseen), ["last_hidden_state"])
    return Case(module, [unseen], dict.fromkeys(unseen, axes), longest=512), samples


def shapes_at(batch: int, names: list[str], example: np.ndarray) -> dict[str, tuple[int, ...]]:
    return dict.fromkeys(names, (batch, TOKENS) if example.ndim == 2 else (batch, *example.shape[1:]))


def estimates(library: Path, profiles: list[dict[str, tuple[int, ...]]]) -> list[float]:
    """As `tcsched bench` gives them."""
    return [ModelBenchmark(library, None, shapes).run().model.seconds for shapes in profiles]


def measure(name: str, gpu: str, layers: int | None, options: dict[str, object], calls: bool, folder: Path) -> bool:
    source, quantized, library = folder / "float32.onnx", folder / "int8.onnx", folder / "model.so"
    case, samples = case_and_samples(name, layers)
    (unseen,) = case.runs
    example = next(iter(unseen.values()))
    export(case, "legacy.onnx", source)
    quantize(source, quantized, samples, **options)
    (right,), (rounded,) = (onnxruntime.InferenceSession(path).run(None, unseen) for path in (source, quantized))

    profiles = [shapes_at(batch, list(unseen), example) for batch in BATCHES]
    report = tcsched.compile(quantized, gpu, library, cast="float16", profiles=profiles, check=unseen).report
    manifest, in_int8 = read_manifest(library), estimates(library, profiles)
    launches = max(sum(launches_of(manifest, call, at) for call in longest_layer(manifest)) for at in manifest.profiles)
    texts = [described(manifest, call) for call in manifest.calls]
    dense = [text for text in texts if "matmul" in text or text.startswith("dense:")]
    int8_dense = sum("dtype=int8" in text for text in dense)

    half = exported_program(case, "float16")
    profiles = [shapes_at(batch, half.graph_signature.user_inputs, example) for batch in BATCHES]
    in_float16 = estimates(tcsched.compile(half, gpu, folder / "half.so", profiles=profiles).path, profiles)

    pairs = dict(zip(BATCHES, zip(in_int8, in_float16, strict=True), strict=True))
    targets = {
        "int8": 0 < int8_dense == len(dense),
        "launches": launches <= MOST_LAUNCHES,
        "speed": all(pairs[batch][0] < pairs[batch][1] for batch in FASTER_AT),
    }
    missed = [target for target, is_met in targets.items() if not is_met]
    cells = (
        name,
        f"{int8_dense} of {len(dense)}",
        str(launches),
        f"{report['check']['outputs'][0]['relative_error']:.3f}",
        f"{np.linalg.norm(rounded - right) / np.linalg.norm(right):.3f}",
        *(f"{ours * 1e3:.2f}, {theirs * 1e3:.2f}" for ours, theirs in pairs.values()),
        "missed: " + ", ".join(missed) if missed else "met",
    )
    click.echo(f"| {' | '.join(cells)} |" + "".join(f"\n    {text}" for text in texts if calls))
    return not missed


@click.command(help=__doc__)
@click.argument("names", nargs=-1, type=click.Choice(list(MODELS)))
@click.option("--gpu", default="a100", show_default=True)
@click.option("--layers", type=click.IntRange(2), help="Keep only the first so many.")
@click.option("--uint8", is_flag=True, help="Quantize the activations to uint8.")
@click.option("--per-tensor", is_flag=True, help="Give each weight one scale.")
@click.option("--calls", is_flag=True, help="List every call of each int8 model.")
def main(names: tuple[str, ...], gpu: str, layers: int | None, uint8: bool, per_tensor: bool, calls: bool) -> None:
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    options = {"activation_type": QuantType.QUInt8 if uint8 else QuantType.QInt8, "per_channel": not per_tensor}
    click.echo(f"| {' | '.join(COLUMNS)} |\n{'|---' * len(COLUMNS)}|")
    met = []
    for name in names or ("bert",):
        try:
            with tempfile.TemporaryDirectory() as folder:
                met.append(measure(name, gpu, layers, options, calls, Path(folder)))
        except tcsched.TcschedError as error:  # a failed check is one
            click.echo(f"| {name} {'| ' * (len(COLUMNS) - 2)}| missed: {' '.join(str(error).split())} |")
            met.append(False)
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
