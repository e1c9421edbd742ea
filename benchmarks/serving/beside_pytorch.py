"""Whole float16 models on this machine's GPU: checked against PyTorch in float32, and timed beside it in float16.

    python -m benchmarks.serving.beside_pytorch [ROW ...] [--log tuned.jsonl] [--jobs N] [--keep FOLDER]

A ROW is a name or a pattern, such as 'bert-*'. The architectures are transformers' and the weights are seeded, so it
needs no network. PyTorch replays its calls of cuBLAS, cuDNN and SDPA as one CUDA graph.
It exits with 1 if a model is wrong.
"""

import fnmatch
import functools
import multiprocessing
import statistics
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import AbstractContextManager
from pathlib import Path

import click
import torch
import transformers

import tcsched
from benchmarks.families.case import Selected
from benchmarks.untrained import with_random_weights
from tcsched._runtime.model.agreement import compare

TOLERANCE = 1e-2  # that of `compile --check` for float16
_WARM_UP_CALLS, _TIMED_CALLS = 50, 200
_MINILM = {"hidden_size": 384, "num_hidden_layers": 6, "intermediate_size": 1536}
_MODELS = {
    "resnet50": lambda: transformers.ResNetForImageClassification(transformers.ResNetConfig(num_labels=1000)),
    "vit": lambda: transformers.ViTForImageClassification(transformers.ViTConfig(num_labels=1000)),
    "bert": lambda: transformers.BertModel(transformers.BertConfig(), add_pooling_layer=False),
    "minilm": lambda: transformers.BertModel(transformers.BertConfig(**_MINILM), add_pooling_layer=False),
    "gpt2": lambda: transformers.GPT2LMHeadModel(transformers.GPT2Config(use_cache=False)),
}
ROWS = (
    *("resnet50-1", "resnet50-8", "resnet50-32", "vit-1", "vit-32"),
    *("bert-1x128", "bert-8x128", "bert-32x128", "minilm-1x128", "minilm-32x128", "gpt2-1x128", "gpt2-1x1024"),
)
COLUMNS = ("Model and input", "On tensor cores", "Launches", "Relative error", "tcsched, ms", "PyTorch, ms", "Speed-up")


def module_and_inputs(row: str) -> tuple[torch.nn.Module, tuple[torch.Tensor, ...]]:
    name, _, sizes = row.partition("-")
    shape = tuple(map(int, sizes.split("x")))
    torch.manual_seed(0)
    model = with_random_weights(_MODELS[name]()).half()
    if len(shape) == 1:
        inputs = {"pixel_values": torch.randn(*shape, 3, 224, 224).half()}
    else:
        inputs = {"input_ids": torch.randint(model.config.vocab_size, shape)}
    is_encoder = isinstance(model, transformers.BertModel)
    if is_encoder:
        lengths = torch.randint(shape[1] // 2, shape[1], (shape[0], 1))
        inputs["attention_mask"] = (torch.arange(shape[1]) < lengths).long()
    return Selected(model, list(inputs), ["last_hidden_state" if is_encoder else "logits"]).eval(), (*inputs.values(),)


def median_milliseconds(call: Callable[[], object]) -> float:
    """Of calls that are enqueued back to back, with an event between each two."""
    for _ in range(_WARM_UP_CALLS):
        call()
    events = [torch.cuda.Event(enable_timing=True) for _ in range(_TIMED_CALLS + 1)]
    for event in events:
        call()
        event.record()
    torch.cuda.synchronize()
    return statistics.median(map(torch.cuda.Event.elapsed_time, events[:-1], events[1:]))


def pytorch_milliseconds(module: torch.nn.Module, inputs: list[torch.Tensor]) -> float:
    """With the layout that cuDNN's tensor-core kernels want, and its fastest algorithms."""
    torch.backends.cudnn.benchmark = True
    module = module.half().to(memory_format=torch.channels_last)
    inputs = [each.contiguous(memory_format=torch.channels_last) if each.ndim == 4 else each for each in inputs]
    module(*inputs)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        module(*inputs)
    return median_milliseconds(graph.replay)


@torch.no_grad()
def measure(row: str, folder: Path, log: Path | None, gpu_lock: AbstractContextManager) -> tuple[list[str], bool]:
    """The table's cells, and whether the model is right."""
    module, inputs = module_and_inputs(row)
    compiled = tcsched.compile(torch.export.export(module, inputs), "local", folder / f"{row}.so", log=log)
    with gpu_lock, tcsched.load(compiled.path) as model:
        on_gpu = [each.cuda() for each in inputs]
        named = dict(zip(model.inputs, on_gpu, strict=True))
        outputs = model(named)
        ours = median_milliseconds(functools.partial(model, named, outputs))
        torch.backends.cudnn.allow_tf32 = False
        (wanted,) = module.cuda().float()(*(each.float() if each.is_floating_point() else each for each in on_gpu))
        (found,) = outputs.values()  # of the last replay
        agreement = compare(row, found.float().cpu().numpy(), wanted.cpu().numpy(), TOLERANCE)
        theirs = pytorch_milliseconds(module, on_gpu)
    error = f"{agreement.relative_error:.1e}" if agreement.ok else f"WRONG: {agreement.relative_error}"
    counts = f"{compiled.report['tensor_core_share']:.1%}", str(compiled.report["launches"])
    return [f"`{row}`", *counts, error, f"{ours:.3f}", f"{theirs:.3f}", f"{theirs / ours:.2f}"], agreement.ok


@click.command(help=f"{__doc__}\nRows: {', '.join(ROWS)}.")
@click.argument("patterns", nargs=-1, metavar="[ROW]...")
@click.option("--log", type=click.Path(exists=True, path_type=Path), help="A tuning log.")
@click.option("--jobs", default=1, help="How many models compile at once. One at a time uses the GPU.")
@click.option("--keep", type=click.Path(exists=True, path_type=Path), help="A folder to leave the libraries in.")
def main(patterns: tuple[str, ...], log: Path | None, jobs: int, keep: Path | None) -> None:
    rows = [row for row in ROWS if any(fnmatch.fnmatch(row, pattern) for pattern in patterns or ("*",))]
    if not rows:
        raise click.UsageError(f"no row matches. Choose from: {', '.join(ROWS)}.")
    if not torch.cuda.is_available():
        raise click.UsageError("this benchmark needs a GPU, and a PyTorch that can use it.")
    click.echo(f"| {' | '.join(COLUMNS)} |\n|{'---|' * len(COLUMNS)}")
    spawn, all_right = multiprocessing.get_context("spawn"), True
    with tempfile.TemporaryDirectory() as folder, spawn.Manager() as manager, ProcessPoolExecutor(jobs, spawn) as pool:
        task = functools.partial(measure, folder=Path(keep or folder), log=log, gpu_lock=manager.Lock())
        for row, future in [(row, pool.submit(task, row)) for row in rows]:
            if error := future.exception():
                cells, is_right = [f"`{row}`", f"failed: {error!r}"], False
            else:
                cells, is_right = future.result()
            click.echo(f"| {' | '.join(cells)} |")
            all_right &= is_right
    sys.exit(not all_right)


if __name__ == "__main__":
    main()
