"""Libraries that are compiled with their weights apart. It exits 1 if a figure misses its target.

    python -m benchmarks.weights_apart checkpoints [resnet50 bert-base]
    python -m benchmarks.weights_apart memory [--megabytes 2000]

`checkpoints` compiles the hub's model once, and runs that library in the emulator with a second checkpoint, in which
every weight has moved. It must agree with PyTorch, be under 10 MB, and make the launches that the second model makes
with its weights compiled in.

`memory` loads a large model on the mock driver, in a new process. The mock GPU's memory is that process's own, so the
weights that stay on the GPU are taken from its peak. What is left must be at most 1.5 times the weights.
"""

import resource
import sys
import tempfile
from pathlib import Path
from typing import Any

import click
import numpy as np

import tcsched
from benchmarks.export_models import BERT, RESNET, classifier, images, sentences
from tcsched.emulator._driver import run_on_mock_driver

MB = 10**6
MOST_LIBRARY_BYTES, MOST_HOST_MEMORY = 10 * MB, 1.5
TOLERANCE = 1e-2  # of the output's norm
GPU = "a100"


def resnet50() -> tuple[Any, dict[str, np.ndarray], str | None]:
    return classifier(RESNET, "float16"), {"pixel_values": images(RESNET, 1).astype(np.float16)}, None


def bert_base() -> tuple[Any, dict[str, np.ndarray], str | None]:
    import transformers

    from benchmarks.families.case import Selected

    inputs = sentences(1, 128)  # MiniLM has BERT's vocabulary
    model = transformers.AutoModel.from_pretrained(BERT, dtype="float32")
    return Selected(model, list(inputs), ["last_hidden_state"]).eval(), inputs, "float16"


MODELS = {"resnet50": resnet50, "bert-base": bert_base}


def fine_tuned(module: Any) -> None:
    """Each weight moves by about a twentieth of itself."""
    import torch

    generator = torch.Generator().manual_seed(0)
    for tensor in module.state_dict().values():
        if tensor.is_floating_point():
            tensor.mul_(1 + 0.05 * torch.randn(tensor.shape, generator=generator))


def second_checkpoint_passes(name: str, folder: Path) -> bool:
    import torch
    from safetensors.torch import save_file

    from tcsched._runtime.model.run import run_model

    module, inputs, cast = MODELS[name]()
    example = tuple(map(torch.from_numpy, inputs.values()))
    program = torch.export.export(module, example)
    apart = tcsched.compile(program, GPU, folder / "apart.so", cast=cast, weights=folder / "first.safetensors")
    named = dict(zip(program.graph_signature.user_inputs, inputs.values(), strict=True))

    def in_pytorch() -> np.ndarray:
        state = {key: each.float() if each.is_floating_point() else each for key, each in module.state_dict().items()}
        wide = tuple(each.float() if each.is_floating_point() else each for each in example)
        return np.asarray(torch.func.functional_call(module, state, wide)[0]).ravel()

    first = in_pytorch()
    fine_tuned(module)
    save_file(module.state_dict(), folder / "second.safetensors")
    wanted, run = in_pytorch(), run_model(apart.path, named, "emulator", folder / "second.safetensors")
    error, moved = (np.linalg.norm(each - wanted) / np.linalg.norm(wanted) for each in (_only(run.outputs), first))
    whole = tcsched.compile(torch.export.export(module, example), GPU, folder / "whole.so", cast=cast)
    launches, size = sum((run.launches or {}).values()), apart.path.stat().st_size
    pairs = list(zip(apart.report["ops"], whole.report["ops"], strict=True))
    print(
        f"{name}: a library of {size / MB:.1f} MB ({whole.path.stat().st_size / MB:.0f} MB with its weights). "
        f"{launches} launches ({whole.report['launches']} with its weights), and "
        f"{sum(one['workload'] == other['workload'] for one, other in pairs)} of {len(pairs)} workloads the same. "
        f"Relative error {error:.1e}, where the first checkpoint gives {moved:.1e}.",
        flush=True,
    )
    return bool(error <= TOLERANCE < moved) and launches == whole.report["launches"] and size < MOST_LIBRARY_BYTES


def _only(outputs: dict[str, np.ndarray]) -> np.ndarray:
    (output,) = outputs.values()
    return output.astype(np.float32).ravel()


def print_peak_of_loading(library: str, weights: str) -> None:
    """The kernel's record of a new process starts from its parent's, so that is cleared first."""
    Path("/proc/self/clear_refs").write_text("5")
    with tcsched.load(library, weights=weights):
        status = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
        usage = resource.getrusage(resource.RUSAGE_SELF)
        print(int(status["VmHWM"].split()[0]) * 1024, usage.ru_utime + usage.ru_stime)


@click.group(help=__doc__)
def main() -> None:
    pass


@main.command()
@click.argument("names", nargs=-1, type=click.Choice(list(MODELS)))
def checkpoints(names: tuple[str, ...]) -> None:
    import torch

    passed = []
    for name in names or MODELS:
        with tempfile.TemporaryDirectory(prefix="tcsched-") as folder, torch.no_grad():
            passed.append(second_checkpoint_passes(name, Path(folder)))
    sys.exit(not all(passed))


@main.command()
@click.option("--megabytes", default=2000, show_default=True, help="Of the weights.")
def memory(megabytes: int) -> None:
    import torch

    from benchmarks.large_models import torch_model

    module, x = torch_model("layers", megabytes * MB, "float16")
    with tempfile.TemporaryDirectory(prefix="tcsched-") as folder:
        files = str(Path(folder, "model.so")), str(Path(folder, "weights.safetensors"))
        report = tcsched.compile(torch.export.export(module, (x,)), GPU, files[0], weights=files[1]).report
        del module
        script = f"from benchmarks.weights_apart import print_peak_of_loading; print_peak_of_loading(*{files!r})"
        done = run_on_mock_driver([sys.executable, "-c", script], GPU, capture_output=True, text=True, check=True)
        nbytes = Path(files[1]).stat().st_size
    peak, seconds = map(float, done.stdout.split())
    host = peak - report["memory"]["weights"]
    print(
        f"{nbytes / MB:.0f} MB of weights load in a peak of {peak / MB:.0f} MB, and {seconds:.0f} s of CPU with the "
        f"emulator's. Less those on the mock GPU, that is {host / MB:.0f} MB, or {host / nbytes:.2f} times their size."
    )
    sys.exit(host > MOST_HOST_MEMORY * nbytes)


if __name__ == "__main__":
    main()
