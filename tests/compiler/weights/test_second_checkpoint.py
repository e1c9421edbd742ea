"""A library is compiled from a fresh model, whose zeros and ones would invite optimisations, and run with another."""

import numpy as np
import pytest

from tests.compiler.weights.support import (
    ConvNet,
    Decoder,
    compare_modes,
    exported,
    relative_error,
    saved,
    torch,
    trained,
)


def example(kind, dtype):
    generator = torch.Generator().manual_seed(0)
    if kind is Decoder:
        return torch.randint(40, (2, 8), generator=generator)
    return torch.randn(2, 3, 8, 8, generator=generator).to(dtype)


@pytest.mark.parametrize(
    ("kind", "dtype", "cast"),
    [
        (ConvNet, torch.float16, None),
        pytest.param(Decoder, torch.float32, "float16", marks=pytest.mark.slow),
        pytest.param(ConvNet, torch.float32, "float16", marks=pytest.mark.slow),
        pytest.param(Decoder, torch.float16, None, marks=pytest.mark.full),
        pytest.param(ConvNet, torch.float32, None, marks=pytest.mark.full),
    ],
)
def test_a_state_dict_gives_what_its_own_model_compiles_to(kind, dtype, cast, tmp_path):
    x, second = example(kind, dtype), trained(kind(), seed=1).to(dtype)
    programs = exported(kind().to(dtype), x), exported(second, x)
    checkpoint = saved(second, tmp_path / "second.safetensors")
    (found,), (compiled_in,) = compare_modes(*programs, checkpoint, {"x": x.numpy()}, tmp_path, cast=cast)
    with torch.no_grad():
        assert relative_error(found, second.double()(x.double() if x.is_floating_point() else x)) < 2e-3
    if kind is ConvNet:
        np.testing.assert_array_equal(found, compiled_in)
    else:  # the GPU's exponential may differ from NumPy's in its last bit
        assert relative_error(found, compiled_in) < 1e-4
