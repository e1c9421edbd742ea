"""onnxruntime's fused operators, compiled and run in the emulator, against onnxruntime."""

import numpy as np
import pytest

from tcsched._compiler.frontend.load import load_model
from tests.compiler.frontend.onnx_support import check, compiled
from tests.compiler.frontend.support import Net, assert_all_close, normal, run_onnxruntime
from tests.compiler.int8.support import integers
from tests.compiler.passes.models import workloads

BATCH, LENGTH, PAST, HEADS, WIDTH = 2, 5, 3, 4, 16
HIDDEN = HEADS * WIDTH
LENGTHS = np.int32([5, 3])
TOKENS = (np.arange(LENGTH) < LENGTHS[:, None]).astype(np.int32)
ANGLES = normal(16, WIDTH // 2)


class FusedNet(Net):
    def __init__(self, dtype="float32", opset=17):
        super().__init__(opset)
        self.dtype = dtype

    def fused(self, op, *inputs, **attributes):
        return self.op(op, *inputs, domain="com.microsoft", **attributes)

    def real(self, *shape, scale=1.0):
        return normal(*shape, seed=len(self.weights) + len(self.inputs), dtype=self.dtype, scale=scale)

    def data(self, *shape):
        return self.given(self.real(*shape))

    def given(self, array):
        return self.input(f"x{len(self.inputs)}", array)

    def tokens(self, width=HIDDEN, length=LENGTH):
        return self.data(BATCH, length, width)

    def cache(self, heads=HEADS, length=PAST):
        return self.data(BATCH, heads, length, WIDTH)

    def tables(self):
        return [function(ANGLES).astype(self.dtype) for function in (np.cos, np.sin)]


def attention(net, *rest, widths=(HIDDEN,) * 3, **attributes):
    weights = [net.real(HIDDEN, sum(widths), scale=0.1), net.real(sum(widths))]
    return net.fused("Attention", net.tokens(), *weights, *rest, num_heads=HEADS, **attributes)


def multi_head(net, *rest, **attributes):
    return net.fused("MultiHeadAttention", *(net.tokens() for _ in "qkv"), *rest, num_heads=HEADS, **attributes)


def group_query(net, length, past, last, *rest, packed=False, **attributes):
    widths = [HIDDEN + 4 * WIDTH, 0, 0] if packed else [HIDDEN, 2 * WIDTH, 2 * WIDTH]
    operands = [net.tokens(width, length) if width else None for width in widths]
    caches = [net.cache(2, past) if past else None for _ in "kv"]
    counts = [net.given(np.int32(last)), np.int32(past + length)]
    return net.fused(
        "GroupQueryAttention", *operands, *caches, *counts, *rest, num_heads=HEADS, kv_num_heads=2, **attributes
    )


ATTENTIONS = {
    "lengths": lambda net: attention(net, net.given(LENGTHS)),
    "ends and starts": lambda net: attention(net, net.given(np.int32([5, 4, 1, 0]))),
    "tokens": lambda net: attention(net, net.given(TOKENS), scale=0.1, mask_filter_value=-3e38),
    "unidirectional": lambda net: attention(net, unidirectional=1),
    "past": lambda net: attention(net, None, net.data(2, BATCH, HEADS, PAST, WIDTH), unidirectional=1, outputs=2),
    "score bias": lambda net: attention(net, None, None, net.data(1, HEADS, LENGTH, LENGTH)),
    "narrow values": lambda net: attention(net, widths=(64, 64, 32), qkv_hidden_sizes=[64, 64, 32]),
    "multi-head": lambda net: multi_head(net, net.real(3 * HIDDEN), net.given(TOKENS)),
    "multi-head with lengths": lambda net: multi_head(net, None, net.given(LENGTHS), unidirectional=1),
    "multi-head with past": lambda net: multi_head(
        net, None, None, net.data(BATCH, 1, LENGTH, PAST + LENGTH), net.cache(), net.cache(), outputs=3
    ),
    "cross": lambda net: net.fused("MultiHeadAttention", net.tokens(), net.cache(), net.cache(), num_heads=HEADS),
    "prompt": lambda net: group_query(net, LENGTH, 0, [4, 4], *net.tables(), do_rotary=1, outputs=3),
    "packed prompt": lambda net: group_query(net, LENGTH, 0, [4, 4], packed=True, local_window_size=2, outputs=3),
    "decoding": lambda net: group_query(
        net, 1, PAST, [3, 3], *net.tables(), do_rotary=1, rotary_interleaved=1, outputs=3
    ),
    "decoding unequal lengths": lambda net: group_query(net, 1, PAST, [3, 1], outputs=3)[0],
}
STANDARD_ATTENTIONS = {
    "plain": lambda net: net.op("Attention", *(net.cache() for _ in "qkv")),
    "grouped": lambda net: net.op("Attention", net.cache(), net.cache(2), net.cache(2), is_causal=1),
    "masked": lambda net: net.op(
        "Attention", *(net.tokens() for _ in "qkv"), net.given(TOKENS[:, None, None] > 0), q_num_heads=4, kv_num_heads=4
    ),
    "cached": lambda net: net.op(
        "Attention", *(net.cache() for _ in "qkv"), None, net.cache(), net.cache(), is_causal=1
    ),
}


def embedding(net):
    ids, segments = (net.given(values.astype(np.int32)) for values in (TOKENS * 7, 1 - TOKENS))
    tables = [net.real(rows, 8) for rows in (9, 6, 2)]
    return net.fused(
        "EmbedLayerNormalization", ids, segments, *tables, net.real(8), net.real(8), net.given(TOKENS), outputs=3
    )


def rotary(net, x, places, **attributes):
    return net.fused("RotaryEmbedding", x, net.given(np.int64(places)), *net.tables(), **attributes)


def packed_matmul(net, bits, *zero_points):
    packed = integers("uint8", 6, 3, 2 * bits)
    sizes = {"K": 40, "N": 6, "bits": bits, "block_size": 16}
    return net.fused("MatMulNBits", net.tokens(40), packed, net.real(18, scale=0.2 / 2**bits), *zero_points, **sizes)


OTHERS = {
    "skip norm": lambda net: net.fused(
        "SkipLayerNormalization", net.tokens(), net.tokens(), *(net.real(HIDDEN) for _ in range(3)), outputs=4
    )[::3],
    "skip RMS norm": lambda net: net.fused(
        "SkipSimplifiedLayerNormalization", net.tokens(), net.tokens(), net.real(HIDDEN), epsilon=0.1, outputs=4
    )[::3],
    "RMS norm": lambda net: net.op("SimplifiedLayerNormalization", net.tokens(), net.real(HIDDEN), epsilon=0.1),
    "embedding": embedding,
    "rotary": lambda net: rotary(net, net.tokens(), TOKENS.cumsum(1)),
    "rotary from an offset": lambda net: rotary(net, net.cache(), [4], interleaved=1),
    "partial rotary": lambda net: rotary(net, net.tokens(), TOKENS.cumsum(1), num_heads=2, rotary_embedding_dim=16),
    "matmul": lambda net: net.fused("FusedMatMul", net.data(2, 4, 3), net.data(2, 5, 4), alpha=0.3, transA=1, transB=1),
    "matmul across the batch": lambda net: net.fused(
        "FusedMatMul", net.data(3, 2, 4), net.data(4, 2, 5), transBatchA=1, transBatchB=1
    ),
    "4-bit matmul": lambda net: [
        packed_matmul(net, 4),
        packed_matmul(net, 4, integers("uint8", 12), None, net.real(6)),
    ],
    "8-bit matmul": lambda net: packed_matmul(net, 8, integers("uint8", 18)),
    "gelus": lambda net: [
        net.fused("Gelu", net.tokens()),
        net.fused("BiasGelu", net.tokens(), net.real(HIDDEN)),
        net.fused("FastGelu", net.tokens()),
        net.fused("FastGelu", net.tokens(), net.real(HIDDEN)),
        net.fused("QuickGelu", net.tokens()),
        net.fused("QuickGelu", net.tokens(), alpha=1.0),
    ],
}


def outputs_of(net, *makers):
    results = [make(net) for make in makers]
    return [name for result in results for name in ([result] if isinstance(result, str) else result)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "keys"),
    [
        (
            lambda net: group_query(net, LENGTH, 0, [4, 4], local_window_size=2, softcap=3.0, outputs=3)[0],
            "causal=top_left,window=2,soft_cap=3,mask=bool,mask_axes=bk,",
        ),
        (
            lambda net: group_query(net, 1, PAST, [3, 1], local_window_size=2, softcap=3.0, outputs=3)[0],
            "causal=bottom_right,window=2,soft_cap=3,mask=bool,mask_axes=bk,lengths=1",
        ),
    ],
)
def test_a_window_and_a_soft_cap_reach_the_kernel(tmp_path, make, keys):
    net = FusedNet("float16")
    output = make(net)
    assert keys in workloads(load_model(net.model(output)))[0]
    check(tmp_path, net, output, tolerance=6e-3)


def test_a_mask_of_lengths_and_a_skip_norm_with_no_bias(tmp_path):
    net = FusedNet()
    attended = ATTENTIONS["lengths"](net)
    check(tmp_path, net, net.fused("SkipLayerNormalization", attended, net.tokens(), net.real(HIDDEN)))


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [("float16", 6e-3), pytest.param("float32", 1e-3, marks=pytest.mark.slow)]
)
def test_left_padding_as_low_as_the_future_attends_to_it_too(tmp_path, dtype, tolerance):
    """A sum with the default filter, −10,000, has steps of 1e-3 in float32."""
    net, lowest = FusedNet(dtype), float(np.finfo(np.float32).min)
    tokens = net.given(TOKENS[:, ::-1].copy())
    outputs = [attention(net, tokens, unidirectional=1, mask_filter_value=lowest)]
    if dtype == "float32":
        bias = np.broadcast_to(np.float32([lowest, lowest, 0, 1, 2]), (BATCH, 1, LENGTH, LENGTH))
        outputs += [
            multi_head(net, None, tokens, unidirectional=1, mask_filter_value=-np.inf),
            multi_head(net, None, tokens, net.given(bias.copy()), unidirectional=1),
            multi_head(net, None, tokens, unidirectional=1),
        ]
    check(tmp_path, net, *outputs, tolerance=tolerance)


@pytest.mark.conformance
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 2e-5), ("float16", 6e-3)])
@pytest.mark.parametrize("makers", [ATTENTIONS, OTHERS], ids=["attention", "others"])
def test_fused_operators(tmp_path, makers, dtype, tolerance):
    net = FusedNet(dtype)
    check(tmp_path, net, *outputs_of(net, *makers.values()), tolerance=tolerance)


@pytest.mark.conformance
def test_operators_that_onnxruntime_has_only_for_gpus(tmp_path):
    net = FusedNet()
    x, skip, bias, weights = net.tokens(), net.tokens(), net.real(HIDDEN), net.real(HIDDEN, HIDDEN, scale=0.1)
    biased = net.op("Add", x, bias)
    values, gates = net.op("Split", biased, axis=-1, outputs=2)
    fused = [
        net.fused("BiasAdd", x, bias, skip),
        net.fused("BiasSplitGelu", x, bias),
        net.fused("GemmFastGelu", x, weights, bias),
    ]
    spelt_out = [
        net.op("Add", biased, skip),
        net.op("Mul", values, net.fused("Gelu", gates)),
        net.fused("FastGelu", net.op("MatMul", x, weights), bias),
    ]
    found = compiled(net.model(*fused), tmp_path)(net.feeds)
    del net.nodes[2:5]
    assert_all_close(found, run_onnxruntime(net.model(*spelt_out), net.feeds))


@pytest.mark.conformance
def test_quantized_attention(tmp_path):
    net = FusedNet()
    operands = [net.given(integers("uint8", BATCH, LENGTH, HIDDEN)), integers("int8", HIDDEN, 3 * HIDDEN) // 2]
    scales = [net.given(np.float32(0.01)), abs(net.real(3 * HIDDEN, scale=0.003))]
    rest = [net.real(3 * HIDDEN), *scales, net.given(LENGTHS), net.given(np.uint8(131))]
    check(tmp_path, net, net.fused("QAttention", *operands, *rest, num_heads=HEADS), tolerance=2e-5)


@pytest.mark.parametrize("name", [*ATTENTIONS, *STANDARD_ATTENTIONS])
def test_attention_operators_become_one_kernel(name):
    net = FusedNet("float16", opset=23)
    outputs = outputs_of(net, (ATTENTIONS | STANDARD_ATTENTIONS)[name])
    kinds = [spec.partition(":")[0] for spec in workloads(load_model(net.model(*outputs)))]
    assert [kind for kind in kinds if kind != "dense"] == ["attention"]
