"""However PyTorch spells attention, it becomes one workload."""

import numpy as np
import pytest

from tcsched._base.errors import Refused
from tcsched._compiler.frontend.load import load_model
from tests.compiler.frontend.support import assert_all_close, normal
from tests.compiler.passes.models import in_emulator, workloads

torch = pytest.importorskip("torch")
aten, attend, DYNAMIC = torch.ops.aten, torch.nn.functional.scaled_dot_product_attention, torch.export.Dim.DYNAMIC

from tests.compiler.frontend.torch_support import exported, in_pytorch  # noqa: E402

ANY_LENGTH = [{2: DYNAMIC}, {2: DYNAMIC}, {2: DYNAMIC}, {2: DYNAMIC}]


def inputs(length=6, dtype="float16"):
    """The mask hides the whole of the first row."""
    mask = normal(2, 1, length, 1) < 9
    mask[:, :, 0] = False
    return *(normal(2, 4, length, 8, seed=seed, dtype=dtype) for seed in range(3)), mask


def bias(mask, like):
    return torch.where(mask, 0.0, -torch.inf).to(like.dtype)


def causal(q, k, v, _):
    return attend(q, k, v, is_causal=True)


def masked(q, k, v, mask):
    return attend(q, k, v, mask)


def lower_triangle(q, k, v, _):
    return attend(q, k, v, torch.ones(q.shape[2], k.shape[2], dtype=torch.bool).tril())


def safe_softmax(q, k, v, mask):
    return aten._safe_softmax(q @ k.mT * 8**-0.5 + bias(mask, q), -1) @ v


def eager(q, k, v, _):
    future = torch.arange(k.shape[2]) > torch.arange(q.shape[2])[:, None]
    return (q @ k.mT / 8**0.5).masked_fill(future, -torch.inf).softmax(-1, torch.float32).to(q.dtype) @ v


def after_a_cache(q, k, v, _):
    keys, values = torch.cat([k, v], 2), torch.cat([v, k], 2)
    return attend(
        q, keys, values, torch.arange(keys.shape[2]) <= (torch.arange(q.shape[2]) + keys.shape[2] - q.shape[2])[:, None]
    )


def assert_fused(program, reference, key, length=6, dtype="float16"):
    mod = load_model(program, cast=None if dtype == "float16" else "float16")
    found = workloads(mod)  # for each of the sizes that a dynamic axis gets a kernel for
    assert {(each.partition(":")[0], key in each.split(",")) for each in found} == {("attention", True)}, found
    arrays = inputs(length, dtype)
    assert_all_close(in_emulator(mod, *arrays), in_pytorch(reference, *arrays), 5e-3)


@pytest.mark.parametrize(
    ("function", "key"),
    [
        (causal, "causal=top_left"),
        (masked, "mask=bool"),
        pytest.param(lower_triangle, "causal=top_left", marks=pytest.mark.full),
        (safe_softmax, "mask=float16"),
        pytest.param(after_a_cache, "causal=bottom_right", marks=pytest.mark.full),
        pytest.param(eager, "causal=top_left", marks=pytest.mark.full),
    ],
)
@pytest.mark.parametrize("dynamic", [None, pytest.param(ANY_LENGTH, marks=pytest.mark.full)])
def test_as_models_write_it(function, key, dynamic):
    assert_fused(exported(function, *inputs(), dynamic=dynamic), function, key, 11 if dynamic else 6)


@pytest.mark.full
@pytest.mark.parametrize(
    ("function", "key", "dynamic"),
    [(causal, "causal=top_left", None), (causal, "mask=bool", ANY_LENGTH), (masked, "mask=bool", None)],
)
def test_in_core_operators(function, key, dynamic):
    program = exported(function, *inputs(dtype="float32"), dynamic=dynamic).run_decompositions()
    assert "scaled_dot_product" not in program.graph_module.code
    assert_fused(program, function, key, 11 if dynamic else 6, "float32")


@pytest.mark.full
@pytest.mark.parametrize(
    "name", ["flash_attention_for_cpu", "flash_attention", "efficient_attention", "cudnn_attention"]
)
def test_as_one_of_pytorchs_kernels(name):
    kernel = getattr(aten, f"_scaled_dot_product_{name}")
    more = () if "flash" in name else (None, False)
    program = exported(lambda q, k, v, _: kernel(q, k, v, *more, 0.0, True)[0], *inputs())
    assert_fused(program, causal, "causal=top_left")
    if more:
        program = exported(lambda q, k, v, m: kernel(q, k, v, bias(m, q).expand(2, 4, 6, 6), False)[0], *inputs())
        assert_fused(program, masked, "mask=float16")


def test_a_causal_mask_whose_alignment_is_in_doubt_is_refused():
    program = exported(
        lambda q, k: aten._scaled_dot_product_flash_attention(q[:, :, :2], k, k, 0.0, True)[0], *inputs()[:2]
    )
    with pytest.raises(Refused, match="align its causal mask"):
        load_model(program)


def transformer(family, implementation, tokens, is_dynamic):
    """One small layer with random weights, and its export."""
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 50, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    decoder = {} if family == "bert" else {"num_key_value_heads": 1, "head_dim": 16, "sliding_window": 7}
    config = transformers.AutoConfig.for_model(family, **sizes, **decoder, num_attention_heads=2, use_cache=False)
    torch.manual_seed(0)
    module = transformers.AutoModel.from_config(config, attn_implementation=implementation).half().eval()

    class Hidden(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.module = module

        def forward(self, *tokens):
            return self.module(*tokens)[0]

    length = torch.export.Dim("length", min=2, max=512)
    shapes = (tuple({1: length} for _ in tokens),) if is_dynamic else None
    return Hidden(), torch.export.export(Hidden(), tuple(map(torch.tensor, tokens)), dynamic_shapes=shapes)


@pytest.mark.full
@pytest.mark.parametrize(
    ("family", "implementation", "is_padded", "is_dynamic", "keys"),
    [
        ("mistral", "sdpa", True, True, "causal=top_left,window=7,mask=bool,mask_axes=bk,"),
        ("gemma2", "eager", False, False, "causal=top_left,window=7,soft_cap=50,empty_rows"),
        ("gemma2", "eager", True, False, "soft_cap=50,mask=float16,mask_axes=bqk,"),
        ("bert", "eager", True, True, "mask=float16,mask_axes=bk,"),
    ],
)
def test_windows_caps_and_padding_in_transformers(family, implementation, is_padded, is_dynamic, keys):
    tokens = [np.arange(48).reshape(2, 24), np.int64(np.arange(24) < [[24], [15]])][: 1 + is_padded]
    module, program = transformer(family, implementation, tokens, is_dynamic)
    mod = load_model(program)
    assert {keys in each for each in workloads(mod) if each.startswith("attention")} == {True}
    with torch.no_grad():
        assert_all_close(in_emulator(mod, *tokens), [module(*map(torch.tensor, tokens)).numpy()], 1e-2)
