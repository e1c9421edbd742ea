"""The operators that PyTorch has only for tensors on a GPU, in terms of those that it has on a CPU too.

Most cannot be traced without a GPU, so they are replaced in the graph before it is decomposed. A result that only
gradients need is None.
"""

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from tcsched._compiler.frontend.torch.call import all_nodes, base_of, enter_in, graph_modules, written_nodes

aten = torch.ops.aten

_REPLACEMENTS: dict[Any, Callable[..., Any]] = {}
_replaces = functools.partial(enter_in, _REPLACEMENTS)


def without_cuda_operators(program: torch.export.ExportedProgram) -> torch.export.ExportedProgram:
    return with_replacements(program, lambda node: _REPLACEMENTS.get(node.target))


def with_replacements(
    program: torch.export.ExportedProgram, replacement: Callable[[torch.fx.Node], Callable[..., Any] | None]
) -> torch.export.ExportedProgram:
    """`replacement` gives what a node is to call in the place of its operator, or None."""
    if not any(map(replacement, all_nodes(program.graph_module))):
        return program
    program = copy.copy(program)
    program._graph_module = copy.deepcopy(program.graph_module)
    for module in graph_modules(program.graph_module):
        for node in module.graph.nodes:
            node.target = replacement(node) or node.target
        module.recompile()
    return program


def allow_other_layouts(program: torch.export.ExportedProgram) -> None:
    """A `view` that fits a GPU kernel's result may not fit the CPU's. A copy will do, unless the memory is written."""
    for module in graph_modules(program.graph_module):
        written = written_nodes(module)
        for node in module.graph.find_nodes(op="call_function", target=aten.view.default):
            if base_of(node) not in written:
                node.target = aten.reshape.default
        module.graph = copy.deepcopy(module.graph)  # which indexes its nodes by target again


def _gates(product: Tensor, bias: Tensor | None) -> Tensor:
    """The fused kernels compute in float32, and round once."""
    wide = product.to(torch.promote_types(product.dtype, torch.float32))
    return wide if bias is None else wide + bias


@_replaces("_thnn_fused_lstm_cell")
def _lstm_gates(
    of_input: Tensor, of_hidden: Tensor, cell: Tensor, input_bias: Any = None, hidden_bias: Any = None
) -> tuple[Any, ...]:
    gates = _gates(of_input, input_bias) + _gates(of_hidden, hidden_bias)
    entering, kept, candidate, leaving = gates.chunk(4, 1)
    new_cell = kept.sigmoid() * cell + entering.sigmoid() * candidate.tanh()
    return (leaving.sigmoid() * new_cell.tanh()).to(cell.dtype), new_cell.to(cell.dtype), None


@_replaces("_thnn_fused_gru_cell")
def _gru_gates(
    of_input: Tensor, of_hidden: Tensor, hidden: Tensor, input_bias: Any = None, hidden_bias: Any = None
) -> tuple[Any, ...]:
    input_reset, input_update, input_new = _gates(of_input, input_bias).chunk(3, 1)
    hidden_reset, hidden_update, hidden_new = _gates(of_hidden, hidden_bias).chunk(3, 1)
    new = (input_new + (input_reset + hidden_reset).sigmoid() * hidden_new).tanh()
    return (new + (input_update + hidden_update).sigmoid() * (hidden - new)).to(hidden.dtype), None


# These three decompose into operators of this file if their tensors are on a GPU.
@_replaces("lstm_cell")
def _lstm_cell(x: Tensor, state: Any, w_ih: Tensor, w_hh: Tensor, b_ih: Any = None, b_hh: Any = None) -> Any:
    return _lstm_gates(functional.linear(x, w_ih), functional.linear(state[0], w_hh), state[1], b_ih, b_hh)[:2]


@_replaces("gru_cell")
def _gru_cell(x: Tensor, hidden: Tensor, w_ih: Tensor, w_hh: Tensor, b_ih: Any = None, b_hh: Any = None) -> Tensor:
    return _gru_gates(functional.linear(x, w_ih), functional.linear(hidden, w_hh), hidden, b_ih, b_hh)[0]


@_replaces("grid_sampler")
def _grid_sampler(x: Tensor, *rest: Any) -> Tensor:
    return (aten.grid_sampler_2d if x.ndim == 4 else aten.grid_sampler_3d)(x, *rest)


@_replaces("cudnn_grid_sampler")
def _cudnn_grid_sampler(x: Tensor, grid: Tensor) -> Tensor:
    """cuDNN has only bilinear sampling, with zeros outside and aligned corners."""
    return aten.grid_sampler_2d(x, grid, 0, 0, True)


@_replaces("cudnn_affine_grid_generator")
def _affine_grid(theta: Tensor, *size: int) -> Tensor:
    return aten.affine_grid_generator(theta, size, True)


@_replaces("_cudnn_rnn")
def _rnn(*args: Any) -> Any:
    return cudnn_rnn((torch.rnn_relu, torch.rnn_tanh, torch.lstm, torch.gru), *args)


def cudnn_rnn(networks: Sequence[Callable[..., Any]], x: Tensor, weights: list[Tensor], *rest: Any) -> Any:
    """`networks` computes each of cuDNN's modes."""
    weights_a_layer, _flat, hidden, cell, mode, *options = rest
    _size, projected, layers, batch_first, dropout, train, bidirectional, batch_sizes, _state = options
    if batch_sizes:
        raise ValueError("a packed sequence cannot be imported; pad it")
    has_biases = weights_a_layer - bool(projected) == 4
    state = hidden if cell is None else (hidden, cell)
    results = networks[mode](x, state, weights, has_biases, layers, dropout, train, bidirectional, batch_first)
    return *results, *[None] * (5 - len(results))


@_replaces("_conv_depthwise2d conv_depthwise3d")
def _depthwise(x: Tensor, weight: Tensor, _kernel: Any, bias: Any, stride: Any, padding: Any, dilation: Any) -> Tensor:
    return _convolved(x, weight, bias, stride, padding, dilation, x.shape[1])


@_replaces("cudnn_convolution")
def _convolution(x: Tensor, weight: Tensor, padding: Any, stride: Any, dilation: Any, groups: int, *_: bool) -> Tensor:
    return _convolved(x, weight, None, stride, padding, dilation, groups)


@_replaces("cudnn_convolution_transpose")
def _transposed_convolution(x: Tensor, weight: Tensor, *options: Any) -> Tensor:
    padding, output_padding, stride, dilation, groups = options[:5]
    return aten.convolution(x, weight, None, stride, padding, dilation, True, output_padding, groups)


@_replaces("cudnn_convolution_relu")
def _convolution_relu(x: Tensor, weight: Tensor, *rest: Any) -> Tensor:
    return _convolved(x, weight, *rest).relu()


@_replaces("cudnn_convolution_add_relu")
def _convolution_add_relu(x: Tensor, weight: Tensor, addend: Tensor, alpha: Any, *rest: Any) -> Tensor:
    return _convolved(x, weight, *rest).add(addend, alpha=1 if alpha is None else alpha).relu()


def _convolved(x: Tensor, weight: Tensor, bias: Any, stride: Any, padding: Any, dilation: Any, groups: int) -> Tensor:
    return aten.convolution(x, weight, bias, stride, padding, dilation, False, [0] * (x.ndim - 2), groups)


@_replaces("_fused_rms_norm")
def _rms_norm(x: Tensor, *rest: Any) -> tuple[Any, ...]:
    return torch._decomp.decompositions._fused_rms_norm(x, *rest)
