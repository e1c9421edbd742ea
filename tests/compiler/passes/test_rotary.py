"""Finding a rotary embedding and a cache's write after a projection, in the ways that models spell them."""

from dataclasses import dataclass

import numpy as np
import pytest
import tvm
from tvm import relax

import tcsched
from tcsched._compiler.frontend.load import load_model
from tcsched._compiler.graph.exprs import op_name
from tcsched._compiler.graph.rewrite import expressions_in
from tcsched._compiler.graph.rotary import ROTARY
from tcsched._compiler.passes import prepare, run_stages, sites_to_emit
from tcsched._cuda.gpus import resolve_gpu
from tcsched._runtime.model.manifest import read_manifest
from tests.compiler.state.support import call, normal, torch

HEADS, HEADS_KV, SIZE, WIDTH, CAPACITY = 4, 2, 32, 64, 48


def by_halves(x, cos, sin):
    """As in transformers."""
    first, second = x.chunk(2, dim=-1)
    return x * torch.cat([cos, cos], -1) + torch.cat([-second, first], -1) * torch.cat([sin, sin], -1)


def half_by_half(x, cos, sin):
    first, second = x.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, sin * first + cos * second], -1)


def by_pairs(x, cos, sin):
    """As in gpt-fast."""
    pairs = x.float().unflatten(-1, (-1, 2))
    real, imaginary, cos, sin = pairs[..., 0], pairs[..., 1], cos.float(), sin.float()
    return torch.stack([real * cos - imaginary * sin, imaginary * cos + real * sin], -1).flatten(-2).type_as(x)


def backwards(x, cos, sin):
    first, second = x.chunk(2, dim=-1)
    return torch.cat([first * cos + second * sin, second * cos - first * sin], -1)


def partly(x, cos, sin):
    return torch.cat([by_halves(x[..., :16], cos[..., :8], sin[..., :8]), x[..., 16:]], -1)


def of_the_last_columns(x, cos, sin):
    return torch.cat([x[..., :16], by_halves(x[..., 16:], cos[..., :8], sin[..., :8])], -1)


def with_other_partners(x, cos, sin):
    first, second = x.chunk(2, dim=-1)
    second = second.roll(1, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


def differently_in_each_head(x, cos, sin):
    return by_halves(x, cos * torch.arange(x.shape[1]).half()[:, None, None], sin)


def by_its_own_values(x, cos, sin):
    return by_halves(x, cos, x[:, :1, :, :16].sin())


def qwen_norm(x, weight):
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def gemma_norm(x, weight):
    wide = x.float()
    return (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6) * (1 + weight.float())).type_as(x)


def built_in_norm(x, weight):
    return torch.nn.functional.rms_norm(x, [SIZE], weight, 1e-6)


def layer_norm(x, weight):
    return torch.nn.functional.layer_norm(x, [SIZE], weight)


def norm_of_all_heads(x, weight):
    return (x.float() * torch.rsqrt(x.float().pow(2).mean((1, 3), keepdim=True) + 1e-6)).type_as(x) * weight


@dataclass(frozen=True)
class Spelling:
    rotate: object = by_halves
    norm: object = None
    cache: str = "BHSD"  # or BSHD, or empty for none
    batch: int = 1
    is_merged: bool = False  # by the model, and with a bias


class Attention(torch.nn.Module):
    """It takes [batch, new, WIDTH], and the position of each new row."""

    def __init__(self, spelling):
        super().__init__()
        torch.manual_seed(0)
        self.spelling, self.widths = spelling, [heads * SIZE for heads in (HEADS, HEADS_KV, HEADS_KV)]
        widths = [sum(self.widths)] if spelling.is_merged else self.widths
        self.projections = torch.nn.ModuleList(torch.nn.Linear(WIDTH, n, bias=spelling.is_merged) for n in widths)
        self.norm_weights = torch.nn.ParameterList(1 + torch.randn(SIZE) / 4 for _ in "qk")
        sizes = {"B": spelling.batch, "H": HEADS_KV, "S": CAPACITY, "D": SIZE}
        for name in ("keys", "values") if spelling.cache else ():
            self.register_buffer(name, torch.zeros([sizes[letter] for letter in spelling.cache]))
        self.half().requires_grad_(False)

    def forward(self, x, positions):
        spelling, projected = self.spelling, [project(x) for project in self.projections]
        projected = projected[0].split(self.widths, -1) if spelling.is_merged else projected
        q, k, v = (each.unflatten(-1, (-1, SIZE)).transpose(1, 2) for each in projected)
        if spelling.norm:
            q, k = (spelling.norm(each, weight) for each, weight in zip((q, k), self.norm_weights, strict=True))
        angles = positions[:, None, :, None] * torch.logspace(0, -2, SIZE // 2)
        cos, sin = angles.cos().half(), angles.sin().half()
        k = spelling.rotate(k, cos, sin)
        attend = torch.nn.functional.scaled_dot_product_attention
        if not spelling.cache:
            return attend(spelling.rotate(q, cos, sin), k, v, is_causal=True, enable_gqa=True)
        k, v = self._written(self.keys, k, positions), self._written(self.values, v, positions)
        q = spelling.rotate(q, cos, sin)
        return attend(q, k, v, torch.arange(CAPACITY) <= positions[:, None, :, None], enable_gqa=True)

    def _written(self, cache, rows, positions):
        if self.spelling.cache == "BSHD":
            return cache.index_copy_(1, positions[0], rows.transpose(1, 2)).transpose(1, 2)
        if self.spelling.batch == 1:
            return cache.index_copy_(2, positions[0], rows)
        return cache.scatter_(2, positions[:, None, :, None].expand_as(rows), rows)


def step(spelling, new, first=0):
    """Each sequence starts three positions after the one before it, where its cache allows that."""
    starts = torch.arange(spelling.batch)[:, None] * (3 if spelling.cache == "BHSD" else 0)
    return (4 * normal(spelling.batch, new, WIDTH, seed=first)).half(), first + starts + torch.arange(new)


def exported(spelling, new=None):
    axis = {1: torch.export.Dim("new", min=1, max=CAPACITY)}
    return torch.export.export(
        Attention(spelling), step(spelling, new or 5), dynamic_shapes=None if new else (axis, axis)
    )


def projection_in(program):
    sites = sites_to_emit(load_model(program), resolve_gpu("a100"))
    return str(next(site for site in sites if site.operator == "matmul").workloads[0].at())


def assert_decodes_as_pytorch(model, spelling, lengths):
    module, first = Attention(spelling).float(), 0
    for new in lengths:
        x, positions = step(spelling, new, first)
        np.testing.assert_allclose(call(model, x, positions)[0], module(x.float(), positions), atol=0.04, rtol=0.01)
        first += new


HEAD_KEYS = "heads=4,heads_kv=2"
FUSED = {
    "halves": (Spelling(), f"rotary=halves,{HEAD_KEYS},cache=1x48"),
    "pairs": (
        Spelling(by_pairs, cache="BSHD", batch=2),
        f"rotary=interleaved,{HEAD_KEYS},cache=2x48,cache_layout=BSHD",
    ),
    "qwen": (Spelling(half_by_half, qwen_norm, batch=3), f"rotary=halves,{HEAD_KEYS},head_norm=1e-06,cache=3x48"),
    "gemma": (Spelling(backwards, gemma_norm, cache=""), f"rotary=halves,{HEAD_KEYS},head_norm=1e-06"),
    "partly": (
        Spelling(partly, built_in_norm, is_merged=True),
        f"epilogue=bias,rotary=halves,{HEAD_KEYS},rotary_dim=16,head_norm=1e-06,cache=1x48",
    ),
}
LEFT_ALONE = [
    *map(Spelling, (of_the_last_columns, with_other_partners, differently_in_each_head, by_its_own_values)),
    *(Spelling(norm=norm) for norm in (layer_norm, norm_of_all_heads)),
]


@pytest.mark.parametrize("name", FUSED)
def test_the_projection_takes_each_spelling(name):
    spelling, keys = FUSED[name]
    assert projection_in(exported(spelling, new=None if name == "halves" else 3)).endswith(f",n=256,k=64,{keys}")


@pytest.mark.parametrize("spelling", LEFT_ALONE, ids=lambda each: (each.norm or each.rotate).__name__)
def test_what_is_no_rotary_embedding_is_left_alone(spelling):
    assert "rotary" not in projection_in(exported(spelling, new=3))


@pytest.mark.parametrize(
    ("name", "new"),
    [
        *(pytest.param(name, new, marks=pytest.mark.slow) for name, new in (("qwen", 1), ("pairs", 4))),
        *(pytest.param(name, 4, marks=pytest.mark.full) for name in ("gemma", "partly")),
    ],
)
def test_a_static_model_decodes_as_pytorch_does(tmp_path, name, new):
    spelling = FUSED[name][0]
    with tcsched.load(
        tcsched.compile(exported(spelling, new), "a100", tmp_path / "model.so").path, device="emulator"
    ) as model:
        assert_decodes_as_pytorch(model, spelling, [new] * 3)


@pytest.mark.full
@pytest.mark.parametrize("gpu", ["a100", "h100"])
@pytest.mark.parametrize("name", FUSED)
def test_one_library_takes_a_prompt_and_decodes(tmp_path, name, gpu):
    spelling = FUSED[name][0]
    with tcsched.load(tcsched.compile(exported(spelling), gpu, tmp_path / "model.so").path, device="emulator") as model:
        assert_decodes_as_pytorch(model, spelling, [35, 1, 1, 4])


@pytest.mark.full
def test_the_norms_weights_may_be_apart(tmp_path):
    spelling, weights = FUSED["qwen"][0], tmp_path / "weights.safetensors"
    compiled = tcsched.compile(exported(spelling, new=2), "a100", tmp_path / "model.so", weights=weights)
    assert "head_norm" in str(read_manifest(compiled.path).variants)
    with tcsched.load(compiled.path, device="emulator", weights=weights) as model:
        assert_decodes_as_pytorch(model, spelling, [2, 2])


@pytest.mark.slow
def test_the_fallback_rotates_and_writes_both_caches_in_one_launch(tmp_path):
    spelling = Spelling(with_other_partners)
    compiled = tcsched.compile(exported(spelling, new=3), "a100", tmp_path / "model.so")
    calls = [each.operators for each in read_manifest(compiled.path).calls if "concat" in each.operators]
    assert len(calls) == 1 and "scatter_rows" in calls[0], calls
    with tcsched.load(compiled.path, device="emulator") as model:
        assert_decodes_as_pytorch(model, spelling, [3, 3])


@pytest.mark.slow
def test_a_full_cache_is_an_error_and_keeps_its_rows(tmp_path):
    spelling = Spelling()
    compiled = tcsched.compile(exported(spelling, new=1), "h100", tmp_path / "model.so")
    assert not any("scatter_rows" in each.operators for each in read_manifest(compiled.path).calls)
    with tcsched.load(compiled.path, device="emulator") as model:
        x, last = step(spelling, 1, CAPACITY - 1)
        call(model, x, last - 1)
        (wanted,) = call(model, x, last)
        for outside in (CAPACITY, -CAPACITY - 1):
            with pytest.raises(tcsched.TcschedError, match=r"cache is full|out of range"):
                call(model, -x, last * 0 + outside)
        np.testing.assert_array_equal(call(model, x, last)[0], wanted)


@pytest.mark.slow
def test_the_operator_is_defined_without_tensor_cores():
    spelling = Spelling(partly, qwen_norm, cache="")
    mod = prepare(load_model(exported(spelling, new=3)))
    assert ROTARY in map(op_name, expressions_in(mod))
    machine = relax.VirtualMachine(tvm.compile(run_stages(mod, "precision"), "llvm"), tvm.cpu())
    x, positions = step(spelling, 3, 7)
    found = machine["main"](*(tvm.runtime.tensor(each.numpy()) for each in (x, positions)))
    found = found if isinstance(found, tvm.runtime.Tensor) else found[0]
    np.testing.assert_allclose(found.numpy(), Attention(spelling).float()(x.float(), positions), atol=0.04, rtol=0.01)
