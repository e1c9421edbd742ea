"""Small libraries that the serving tests share."""

import pytest

import tcsched
from tests.compiler.passes.models import model
from tests.runtime.serve.models import ROWS, decoder, two_layers


@pytest.fixture(scope="session")
def static(tmp_path_factory):
    """For the H100, whose kernels hold their tensors' addresses in tensor maps."""
    mod = model(two_layers, ((ROWS, 64), "float16"), ((ROWS, 64), "float16"))
    with tcsched.strategy.pin("dense", "wgmma"):
        return tcsched.compile(mod, "h100", tmp_path_factory.mktemp("serve") / "static.so")


@pytest.fixture(scope="session")
def dynamic(tmp_path_factory):
    mod = model(decoder, (("past", 64), "float16"), (("new", 64), "float16"))
    path = tmp_path_factory.mktemp("serve") / "dynamic.so"
    return tcsched.compile(mod, "h100", path, shapes={"x": "past,64", "y": "new:1..8,64"})
