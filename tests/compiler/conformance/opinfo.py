"""PyTorch's OpInfo samples, exported, compiled for an A100 and run in the emulator.

    python -m tests.compiler.conformance.opinfo [--samples N] [--dtype float16] [--cpu] [NAME ...]

Every tensor of a sample is an input of the model, since what depends on weights alone is computed by PyTorch itself.
"""

import argparse
import functools
import logging
import random
import tempfile
import warnings
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils import _pytree as pytree

import tcsched
from tcsched._base.errors import Failed, Refused
from tcsched._compiler.frontend.load import load_model
from tests.compiler.conformance.opinfo_names import NAMES, WITH_TIES
from tests.compiler.frontend.support import on_cpu

SAMPLES = {"float32": 4, "float16": 6}  # of each operator
_TOLERANCES = {"float16": 2e-3, "float32": 2e-5, "float64": 1e-9}
_MOST_ELEMENTS = 20_000
_BATCH = 16  # samples to a model
_INFOS = {info.full_name: info for info in op_db}


@dataclass
class Sample:
    name: str
    number: int
    leaves: list
    structure: object
    outcome: str = ""  # "right", "wrong", "refused", "failed" or, where PyTorch cannot export it, "not exported"
    detail: str = ""

    @property
    def tensors(self):
        return [leaf for leaf in self.leaves if isinstance(leaf, torch.Tensor)]

    def __call__(self, tensors):
        tensors = iter(tensors)
        leaves = [next(tensors) if isinstance(leaf, torch.Tensor) else leaf for leaf in self.leaves]
        x, args, kwargs = pytree.tree_unflatten(leaves, self.structure)
        result = _INFOS[self.name].op(x, *args, **kwargs)
        if self.name in WITH_TIES and isinstance(result, tuple):  # any of the equal values' indices is right
            axis = kwargs.get("dim", args[WITH_TIES[self.name]] if len(args) > WITH_TIES[self.name] else -1)
            values, indices = result
            result = values, x.gather(axis, indices if indices.ndim == x.ndim else indices.unsqueeze(axis))
        return [leaf for leaf in pytree.tree_leaves(result) if isinstance(leaf, torch.Tensor)]

    def __str__(self):
        shown = [f"{str(x.dtype)[6:]}{list(x.shape)}" if isinstance(x, torch.Tensor) else x for x in self.leaves]
        return (
            f"{self.outcome}: {self.name} #{self.number} {pytree.tree_unflatten(shown, self.structure)} {self.detail}"
        )


class _Model(torch.nn.Module):
    def __init__(self, samples):
        super().__init__()
        self.samples = samples

    def forward(self, inputs):
        return [sample(tensors) for sample, tensors in zip(self.samples, inputs, strict=True)]


def samples_of(name, dtype, count):
    """A seeded choice among those that PyTorch itself runs."""
    info, dtype = _INFOS[name], getattr(torch, dtype)
    if dtype not in info.supported_dtypes("cpu"):
        return []
    torch.manual_seed(0)
    samples = []
    for number, each in enumerate(info.sample_inputs("cpu", dtype)):
        leaves, structure = pytree.tree_flatten((each.input, each.args, each.kwargs))
        leaves = [leaf.detach().clone().contiguous() if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]
        samples.append(Sample(name, number, leaves, structure))
    random.Random(f"{name} {dtype}").shuffle(samples)
    samples = [each for each in samples if each.tensors and max(map(torch.numel, each.tensors)) <= _MOST_ELEMENTS]
    return [each for each in samples if not _is_training(each)][:count]


def _is_training(sample):
    *_, kwargs = pytree.tree_unflatten(sample.leaves, sample.structure)
    updates_statistics = kwargs.get("training") or (
        sample.name.endswith("instance_norm") and kwargs.get("running_mean") is not None
    )
    return bool(updates_statistics or kwargs.get("dropout_p") or kwargs.get("max_norm"))


def judge(samples, run):
    """Give each sample its outcome. They are one model if that works, and are halved until it does."""
    inputs = [[tensor.clone() for tensor in sample.tensors] for sample in samples]
    outcome = "not exported"
    try:
        program = torch.export.export(_Model(samples), (inputs,))
        if len(samples) == 1:  # a program that fails its own assertions is a faulty export
            program.module()([[tensor.clone() for tensor in samples[0].tensors]])
        outcome = "failed"
        found = iter(run(program, [tensor.numpy() for sample in samples for tensor in sample.tensors]))
    except (Refused, Failed, RuntimeError, ValueError, TypeError, AssertionError) as error:
        if len(samples) > 1:
            judge(samples[: len(samples) // 2], run)
            judge(samples[len(samples) // 2 :], run)
        else:
            samples[0].outcome = "refused" if isinstance(error, Refused) else outcome
            samples[0].detail = str(error).strip()[:400]
        return
    for sample in samples:
        expected = sample([tensor.clone() for tensor in sample.tensors])
        details = [_difference(sample, index, next(found), want) for index, want in enumerate(expected)]
        sample.detail = "; ".join(filter(None, details))
        sample.outcome = "wrong" if sample.detail else "right"


def _difference(sample, index, got, want):
    want = want.numpy()
    if (got.dtype, got.shape) != (want.dtype, want.shape):
        return f"{got.dtype}{list(got.shape)} for {want.dtype}{list(want.shape)}"
    if want.dtype.kind != "f":
        is_close = got == want
    else:
        # A float64 result is no more exact than the inputs' dtype made it.
        dtypes = [str(want.dtype), *(str(tensor.dtype)[6:] for tensor in sample.tensors)]
        close = functools.partial(_close, got, tolerance=max(_TOLERANCES.get(dtype, 0) for dtype in dtypes))
        if not (is_close := close(want)).all():
            # Some of PyTorch's CPU kernels round at every step. The exact result is right too.
            exact = sample([each.double() if each.is_floating_point() else each.clone() for each in sample.tensors])
            is_close |= close(exact[index].numpy().astype(want.dtype))
    return "" if is_close.all() else f"output {index} has {got[~is_close][:3]} for {want[~is_close][:3]}"


def _close(got, want, tolerance):
    """Sums cancel, so an error may be relative to the typical value as well as to the element itself."""
    finite = np.abs(want[np.isfinite(want)].astype(np.float64))
    typical = max(np.median(finite), 0.1) if finite.size else 0
    return np.isclose(got.astype(np.float64), want.astype(np.float64), tolerance, tolerance * typical, equal_nan=True)


def in_emulator(program, arrays):
    mod = load_model(program)
    with tempfile.TemporaryDirectory() as folder:
        model = tcsched.compile(mod, "a100", Path(folder) / "model.so")
        return list(model(dict(zip(mod.attrs["tcsched.inputs"], arrays, strict=True)), device="emulator").values())


def through_llvm(program, arrays):
    """Quicker, for work on the importer. It has TVM's operators and not the fallback's, so it vouches for nothing."""
    return on_cpu(load_model(program))(*arrays)


def run_samples(dtype, names=NAMES, count=None, run=in_emulator):
    """Yields the samples, each with its outcome."""
    logging.getLogger("torch").setLevel(logging.CRITICAL)
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")
        samples = [sample for name in names for sample in samples_of(name, dtype, count or SAMPLES.get(dtype, 4))]
        for start in range(0, len(samples), _BATCH):
            judge(batch := samples[start : start + _BATCH], run)
            yield from batch


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=NAMES)
    parser.add_argument("--samples", type=int)
    parser.add_argument("--dtype", action="append")
    parser.add_argument("--cpu", action="store_true")
    options = parser.parse_args()
    for dtype in options.dtype or ("float32", "float16"):
        counts = Counter()
        for sample in run_samples(dtype, options.names, options.samples, through_llvm if options.cpu else in_emulator):
            counts[sample.outcome] += 1
            if sample.outcome != "right":
                print(sample, flush=True)
        print(dtype, dict(counts), flush=True)


if __name__ == "__main__":
    main()
