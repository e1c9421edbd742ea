"""Programs that change their buffers, run step by step in the emulator and in PyTorch."""

import copy

import numpy as np
import pytest

import tcsched
from tcsched._runtime.model.manifest import read_manifest

torch = pytest.importorskip("torch")


class Stateful(torch.nn.Module):
    """`step(self, *inputs)`, with these buffers."""

    def __init__(self, step, **buffers):
        super().__init__()
        self.step = step
        for name, tensor in buffers.items():
            self.register_buffer(name, tensor.clone())

    def forward(self, *inputs):
        return self.step(self, *inputs)


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def compile_module(module, example, folder, dynamic=None, gpu="a100", **options):
    example = tuple(each.clone() for each in example)
    program = torch.export.export(copy.deepcopy(module), example, dynamic_shapes=dynamic and (tuple(dynamic),))
    return tcsched.compile(program, gpu, folder / "model.so", **options)


def call(model, *tensors):
    return list(model(dict(zip(model.inputs, (each.numpy() for each in tensors), strict=True))).values())


def assert_steps_agree(model, module, steps):
    """The outputs agree, and so do the inputs afterwards."""
    for inputs in steps:
        ours, theirs = ([each.clone() for each in inputs] for _ in range(2))
        found, wanted = call(model, *ours), module(*theirs)
        wanted = [] if wanted is None else wanted if isinstance(wanted, tuple) else [wanted]
        for one, other in zip([*found, *ours], [*wanted, *theirs], strict=True):
            np.testing.assert_allclose(one, other, rtol=1e-5, atol=1e-5)


def operators_of(compiled):
    return [operator for call in read_manifest(compiled.path).calls for operator in call.operators]
