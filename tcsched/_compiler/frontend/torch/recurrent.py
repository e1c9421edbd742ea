"""PyTorch's LSTM, GRU and RNN. It would unroll them as it decomposes a program, so an operator of ours stands in."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from tvm.relax import op

from tcsched._compiler.frontend.ops import recurrent
from tcsched._compiler.frontend.ops.slicing import concatenate
from tcsched._compiler.frontend.ops.tensors import reshaped, transposed
from tcsched._compiler.frontend.torch.call import CONVERTERS_BY_NAME, AtenCall
from tcsched._compiler.frontend.torch.cuda_operators import cudnn_rnn
from tcsched._compiler.frontend.torch.failures import layer_name
from tcsched._compiler.frontend.values import emit
from tcsched._compiler.graph.exprs import dims_of
from tcsched._tvm.aliases import Expr

aten = torch.ops.aten

_KINDS = ("rnn_relu", "rnn_tanh", "lstm", "gru")  # in the order of cuDNN's modes
_NETWORKS = {getattr(aten, kind).input: kind for kind in _KINDS}
_LAYER = "tcsched::recurrent_layer"

torch.library.define(
    _LAYER, "(Tensor x, Tensor[] states, Tensor[] weights, str kind, bool has_biases, int time_axis) -> Tensor[]"
)


@torch.library.register_fake(_LAYER)
def _results(x: Tensor, states: list[Tensor], *_: Any) -> list[Tensor]:
    directions, _batch, width = states[0].shape
    return [x.new_empty(*x.shape[:2], directions * width), *(x.new_empty(each.shape) for each in states)]


def stand_in(node: fx.Node) -> Callable[..., Any] | None:
    """What to call in the place of a node's operator, if that is a recurrent network."""
    if node.target is aten._cudnn_rnn.default:
        return functools.update_wrapper(
            functools.partial(cudnn_rnn, [functools.partial(_network, each, None) for each in _KINDS]), cudnn_rnn
        )
    if node.target not in _NETWORKS:
        return None
    dtype = getattr(node.meta.get("val", [None])[0], "dtype", None)  # which an autocast may have chosen
    return functools.update_wrapper(functools.partial(_network, _NETWORKS[node.target], dtype), _network)


def _network(kind: str, dtype: torch.dtype | None, x: Tensor, state: Any, weights: list[Tensor], *options: Any) -> Any:
    has_biases, layers, dropout, train, bidirectional, batch_first = options
    directions, count, last = 1 + bidirectional, len(weights) // layers, []
    for layer in range(layers):
        if layer and train and dropout:
            x = torch.dropout(x, dropout, train)
        states = [
            each[layer * directions : (layer + 1) * directions] for each in (state if kind == "lstm" else [state])
        ]
        own = weights[layer * count : (layer + 1) * count]
        x, *states = torch.ops.tcsched.recurrent_layer(x, states, own, kind, has_biases, int(batch_first))
        last.append(states)
    return tuple(each.to(dtype or x.dtype) for each in (x, *map(torch.cat, zip(*last, strict=True))))


def _stacked(tensors: Sequence[Expr]) -> Expr:
    return concatenate([reshaped(each, [1, *dims_of(each)]) for each in tensors], 0)


def _convert(
    call: AtenCall, x: Expr, states: list[Expr], weights: list[Expr], kind: str, has_biases: bool, time_axis: int
) -> list[Expr | None]:
    """Each direction has a weight for the input and one for the state, then their biases, then any projection."""
    directions, batch, width = dims_of(states[0])
    count = len(weights) // directions
    of_input, of_state, *others = (_stacked(weights[at::count]) for at in range(count))
    biases = [others.pop(0) if has_biases else None for _ in range(2)]
    recurrence, activations = recurrent.Linear(of_state, biases[1]), [_on(op.sigmoid), _on(op.tanh), _on(op.tanh)]
    if kind == "lstm":
        cell = recurrent.lstm_cell(
            recurrence, activations, "ifco", projection=next(map(recurrent.Linear, others), None)
        )
    elif kind == "gru":
        cell = recurrent.gru_cell(recurrence, activations, update_first=False, linear_before_reset=True)
    else:
        cell = recurrent.plain_cell(recurrence, _on(op.nn.relu if kind == "rnn_relu" else op.tanh))
    gates, reverses = {"lstm": 4, "gru": 3}.get(kind, 1), [False, True][:directions]
    layer = recurrent.RecurrentLayer(
        layer_name(call.node), recurrent.Linear(of_input, biases[0]), gates, cell, reverses
    )
    output, last = layer(x, time_axis, states, has_output=call.is_used(0))
    if output is not None:
        output = reshaped(transposed(output, [0, 2, 1, 3]), [dims_of(output)[0], batch, directions * width])
        output = transposed(output, [time_axis, 1 - time_axis, 2])
    return [output, *last]


def _on(function: Callable[[Expr], Expr]) -> recurrent.Activation:
    return lambda x: emit(function(x))


CONVERTERS_BY_NAME["tcsched.recurrent_layer.default"] = _convert
