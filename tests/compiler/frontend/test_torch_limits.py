"""A small program that asks for too much is refused, or left to the GPU, and importing takes linear time."""

import numpy as np
import pytest

from tcsched._base.errors import Refused
from tcsched._compiler.frontend.load import load_model
from tcsched._compiler.passes import prepare
from tests.compiler.frontend.support import assert_all_close, normal, on_cpu, operators

torch = pytest.importorskip("torch")

from tcsched._compiler.frontend.torch import translator  # noqa: E402
from tests.compiler.frontend.torch_support import Function  # noqa: E402

BILLION = 10**9


def exported(function, *inputs, **options):
    return torch.export.export(Function(function), inputs, **options)


@pytest.mark.parametrize(
    ("constant", "operator"),
    [
        (lambda: torch.arange(BILLION), "arange"),
        (lambda: torch.arange(10**5)[:, None] * torch.arange(10**5), "multiply"),
        (lambda: torch.arange(4).expand(BILLION, 4), "broadcast_to"),
    ],
)
def test_a_constant_that_grows_too_much_is_left_to_the_gpu(constant, operator):
    program = exported(lambda x: x + constant(), torch.ones(1, dtype=torch.int64))
    assert operator in operators(prepare(load_model(program)))


def test_what_is_left_to_the_gpu_has_the_same_values(monkeypatch):
    monkeypatch.setattr(translator, "MOST_COMPUTED_ELEMENTS", 10)
    mod = load_model(exported(lambda x: x * (torch.arange(20)[:, None] >= torch.arange(5)), torch.ones(5)))
    assert "arange" in operators(mod)
    assert_all_close(on_cpu(mod)(normal(5)), [normal(5) * np.tri(20, 5, dtype="float32")])


def test_one_that_only_pytorch_could_compute_is_refused():
    program = exported(lambda x: x + torch.kaiser_window(BILLION), torch.ones(1))
    with pytest.raises(Refused, match=r"node .*limit is 67,108,864"):
        load_model(program)


@pytest.mark.slow
def test_caches_whose_axes_pytorch_does_not_relate_are_translated_twice(monkeypatch):
    def layers(x, *caches):
        for key, value in zip(caches[::2], caches[1::2], strict=True):
            x = torch.nn.functional.scaled_dot_product_attention(x, key, value)
        return x

    caches = [torch.ones(1, 1, 5, 8) for _ in range(8)]
    axes = [None, *({2: torch.export.Dim.DYNAMIC} for _ in caches)]
    program = exported(layers, torch.ones(1, 1, 2, 8), *caches, dynamic_shapes=(tuple(axes),))
    walks, translate = [], translator.Translator.translate
    monkeypatch.setattr(translator.Translator, "translate", lambda *args: (walks.append(1), translate(*args))[1])
    assert len(load_model(program).attrs["tcsched.derived_axes"]) == 4
    assert len(walks) == 2
