"""Exporting a function of tensors, and comparing its compiled model in the emulator with PyTorch."""

import numpy as np
import torch

import tcsched
from tcsched._compiler.frontend.load import load_model
from tests.compiler.frontend.support import assert_all_close


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *tensors):
        return self.function(*tensors)


def tensors_of(arrays):
    return tuple(torch.from_numpy(np.array(array)) for array in arrays)


def exported(function, *arrays, dynamic=None, **options):
    """`dynamic` has each input's dynamic axes, as torch.export takes them."""
    return torch.export.export(
        Function(function), tensors_of(arrays), dynamic_shapes=dynamic and (tuple(dynamic),), **options
    )


def compiled(program, folder, **options):
    """The program as a function from arrays to a list of arrays."""
    mod = load_model(program, **options)
    model, names = tcsched.compile(mod, "a100", folder / "model.so"), list(mod.attrs["tcsched.inputs"])
    return lambda *arrays: list(model(dict(zip(names, arrays, strict=True)), device="emulator").values())


def in_pytorch(function, *arrays):
    with torch.no_grad():
        result = function(*tensors_of(arrays))
    return [each.numpy() for each in (result if isinstance(result, tuple | list) else [result])]


def check(folder, function, *arrays, dynamic=None, others=(), tolerance=1e-5):
    """Gives the outputs. `others` are more inputs for the same library."""
    run = compiled(exported(function, *arrays, dynamic=dynamic), folder)
    for inputs in (*others, arrays):
        outputs = run(*inputs)
        assert_all_close(outputs, in_pytorch(function, *inputs), tolerance)
    return outputs
