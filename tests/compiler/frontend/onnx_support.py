"""Comparing an ONNX model's compiled library, in the emulator, with onnxruntime."""

import io
import warnings

import onnx
import pytest

import tcsched
from tests.compiler.frontend.support import assert_all_close, run_onnxruntime


def compiled(model, folder, **options):
    """The model as a function from named arrays to a list of arrays."""
    library = tcsched.compile(model, "a100", folder / "model.so", **options)
    return lambda feeds: list(library(feeds, device="emulator").values())


def check(folder, net, *outputs, others=(), tolerance=1e-5, **options):
    """Gives the outputs. `others` are more inputs for the same library."""
    model = net.model(*outputs)
    run = compiled(model, folder, **options)
    for feeds in (*others, net.feeds):
        found = run(feeds)
        assert_all_close(found, run_onnxruntime(model, feeds), tolerance)
    return found


def legacy_export(function, feeds, **options):
    """A function of tensors, through `torch.onnx.export(dynamo=False)`."""
    torch = pytest.importorskip("torch")
    from tests.compiler.frontend.torch_support import Function, tensors_of

    file, module = io.BytesIO(), function if isinstance(function, torch.nn.Module) else Function(function)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # it is deprecated, and it warns of every number that it traces
        torch.onnx.export(
            module.eval(), tensors_of(feeds.values()), file, input_names=list(feeds), dynamo=False, **options
        )
    return onnx.load_from_string(file.getvalue())
