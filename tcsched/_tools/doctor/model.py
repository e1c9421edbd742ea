"""A small model, and its result in NumPy: GEMMs with epilogues, attention, and a norm that the fallback computes.

From sm_90 on its launches overlap. Its last GEMM is deep enough to be split, and so takes the model's counters.
"""

import warnings
from pathlib import Path
from typing import Any

import numpy as np
from tvm import relax, tirx

from tcsched._base.errors import Failed, TcschedWarning
from tcsched._runtime.model.agreement import compare
from tcsched._runtime.serve.model import load
from tcsched._tools.doctor.child import Mismatch

_TOKENS, _HEADS, _WIDTH, _INNER_WIDTH = 40, 2, 64, 2048
# A call at a length that an earlier one had is a CUDA graph's launch, on new inputs.
_STATIC_TOKENS, _DYNAMIC_TOKENS = (_TOKENS,) * 3, (_TOKENS, 1, 150, _TOKENS)
_EPSILON, _TOLERANCE = 1e-5, 5e-3


def _weights() -> tuple[np.ndarray, np.ndarray]:
    """Four matrices, for Q, K, V and the output, and three vectors: a bias, and the norm's scale and shift."""
    generator = np.random.default_rng(0)
    matrices = generator.standard_normal((4, _WIDTH, _WIDTH)) / _WIDTH**0.5
    return matrices.astype("float16"), generator.standard_normal((3, _WIDTH)).astype("float16")


def _feed_forward_weights() -> list[np.ndarray]:
    generator, shapes = np.random.default_rng(1), ((_WIDTH, _INNER_WIDTH), (_INNER_WIDTH, _WIDTH))
    return [(generator.standard_normal(shape) / shape[0] ** 0.5).astype("float16") for shape in shapes]


def encoder_layer(dynamic: bool) -> Any:
    op, builder = relax.op, relax.BlockBuilder()
    (*projections, output), (bias, scale, shift) = ([*map(relax.const, group)] for group in _weights())
    up, down = map(relax.const, _feed_forward_weights())
    tokens = tirx.Var("tokens", "int64") if dynamic else _TOKENS
    x = relax.Var("x", relax.TensorType([tokens, _WIDTH], "float16"))
    with builder.function("main", [x]):
        with builder.dataflow():
            q, k, v = (op.reshape(op.matmul(x, each), [1, tokens, _HEADS, _WIDTH // _HEADS]) for each in projections)
            attended = op.reshape(op.nn.attention(q, k, v), [tokens, _WIDTH])
            hidden = op.nn.relu(op.matmul(attended, output) + bias) + x
            hidden = op.matmul(op.nn.relu(op.matmul(hidden, up)), down)
            result = builder.emit_output(op.nn.layer_norm(hidden, scale, shift, axes=[1], epsilon=_EPSILON))
        builder.emit_func_output(result)
    return builder.get()


def _in_numpy(x: np.ndarray) -> np.ndarray:
    (*projections, output), (bias, scale, shift) = (group.astype(float) for group in _weights())
    q, k, v = ((x @ each).reshape(len(x), _HEADS, -1).swapaxes(0, 1) for each in projections)
    scores = np.exp(q @ k.swapaxes(1, 2) / q.shape[-1] ** 0.5)
    attended = (scores / scores.sum(-1, keepdims=True) @ v).swapaxes(0, 1).reshape(x.shape)
    hidden = np.maximum(attended @ output + bias, 0) + x
    up, down = _feed_forward_weights()
    hidden = np.maximum(hidden @ up, 0) @ down
    centred = hidden - hidden.mean(1, keepdims=True)
    return centred / np.sqrt(centred.var(1, keepdims=True) + _EPSILON) * scale + shift


def call_and_compare(library: Path, device: str, dynamic: bool) -> str:
    sizes = _DYNAMIC_TOKENS if dynamic else _STATIC_TOKENS
    with warnings.catch_warnings(record=True) as caught, load(library, device) as model:
        warnings.simplefilter("always", TcschedWarning)
        for call, tokens in enumerate(sizes, start=1):
            x = np.random.default_rng(call).standard_normal((tokens, _WIDTH)).astype("float16")
            ((name, found),) = model({"x": x}).items()
            if not (agreement := compare(name, found, _in_numpy(x), _TOLERANCE)).ok:
                how = agreement.how_it_differs()
                raise Mismatch(f"in call {call} of {len(sizes)}, with {tokens} tokens, the output is wrong: {how}")
    # A model whose capture fails only warns, and goes on without a graph.
    if warned := [str(each.message) for each in caught if each.category is TcschedWarning]:
        raise Failed(warned[0])
    how = f"at {len(set(sizes))} lengths" if dynamic else f"in {len(sizes)} calls, with a CUDA graph"
    return f"an encoder layer matched NumPy {how}"
