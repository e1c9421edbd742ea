"""GEMMs, convolutions, attention and normalisations, in the forms that the later passes match."""

from typing import Any

from tvm import relax

from tcsched._compiler.frontend.ops import norms
from tcsched._compiler.frontend.ops.padding import pad
from tcsched._compiler.frontend.ops.tensors import (
    expanded,
    like,
    matmul_shapes,
    reshaped,
    unstretched,
    wide_dtype,
    with_shape,
)
from tcsched._compiler.frontend.torch.call import AtenCall, array_of, converts
from tcsched._compiler.frontend.values import current_builder, emit, same_extent
from tcsched._compiler.graph.attention import scaled_dot_product_attention
from tcsched._compiler.graph.exprs import dims_of, dtype_of, size_of
from tcsched._tvm.aliases import Expr

op = relax.op


@converts("matmul mm bmm _int_mm mm.dtype bmm.dtype")
def _matmul(call: AtenCall, left: Expr, right: Expr, _out_dtype: Any = None) -> Expr:
    return _product(call, left, right, call.dtype)


def _product(call: AtenCall, left: Expr, right: Expr, dtype: str) -> Expr:
    if same_extent(dims_of(left)[-1], 0):
        return expanded(call.tensor(0, dtype), call.shape)
    shapes = matmul_shapes(dims_of(left), dims_of(right))
    left, right = (with_shape(*pair) for pair in zip((left, right), shapes, strict=True))
    return emit(op.matmul(left, right, out_dtype=None if dtype == dtype_of(left) else dtype))


@converts("linear")
def _linear(call: AtenCall, x: Expr, weight: Expr, bias: Expr | None) -> Expr:
    result = _matmul(call, x, emit(op.permute_dims(weight)))
    return result if bias is None else op.add(*call.promoted(result, bias))


@converts("addmm baddbmm addmv _sparse_addmm addmm.dtype baddbmm.dtype")
def _addmm(
    call: AtenCall, addend: Expr, left: Expr, right: Expr, _out_dtype: Any = None, *, beta: float, alpha: float
) -> Expr:
    dtype = call.dtype if alpha == 1 and beta in (0, 1) else wide_dtype(call.dtype)
    result, addend = call.promoted(_product(call, left, right, dtype), addend, dtype=dtype)
    result = result if alpha == 1 else result * call.tensor(alpha, dtype)
    return result if beta == 0 else result + (addend if beta == 1 else addend * call.tensor(beta, dtype))


@converts("convolution")
def _convolution(call: AtenCall, x: Expr, weight: Expr, bias: Expr | None, *window: Any) -> Expr:
    *by_axis, transposed, output_padding, groups = window
    rank = x.ty.ndim - 2
    strides, padding, dilation, extra = (list(each) * (rank // len(each)) for each in (*by_axis, output_padding))
    options = {"strides": strides, "dilation": dilation, "groups": groups}
    if not transposed:
        result = getattr(op.nn, f"conv{rank}d")(x, weight, padding=padding, **options)
    elif all(more < stride for more, stride in zip(extra, strides, strict=True)):
        result = getattr(op.nn, f"conv{rank}d_transpose")(x, weight, padding=padding, output_padding=extra, **options)
    else:  # which PyTorch allows of a dilated kernel, and Relax does not
        whole = emit(getattr(op.nn, f"conv{rank}d_transpose")(x, weight, **options))
        widths = [(-less, more - less) for less, more in zip(padding, extra, strict=True)]
        result = pad(whole, [(0, 0), (0, 0), *widths])
    return result if bias is None else op.add(result, op.reshape(bias, [1, -1, *[1] * rank]))


@converts("_softmax", op.nn.softmax)
@converts("_log_softmax", op.nn.log_softmax)
def _softmax(function: Any, call: AtenCall, x: Expr, axis: int, _half_to_float: bool) -> Expr:
    x = call.with_an_axis(call.tensor(x))
    return call.without_added_axis(function(x, axis % x.ty.ndim))


@converts("scaled_dot_product_attention")
def _attention(
    call: AtenCall,
    query: Expr,
    key: Expr,
    value: Expr,
    attn_mask: Expr | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool = False,
) -> Expr:
    if dropout_p:
        raise ValueError("it drops weights at random; export model.eval()")
    length = dims_of(key)[-2]
    if same_extent(length, 0):
        return expanded(like(query, 0), call.shape)
    value = with_shape(value, [*dims_of(value)[:-2], length, dims_of(value)[-1]])
    mask = attn_mask
    if mask is not None and dtype_of(mask) == "bool" and (array := array_of(mask)) is not None and array.all():
        mask = None  # Hugging Face's models build one even where nothing is masked
    if mask is not None:
        scores = [*call.shape[:-2], dims_of(query)[-2], length]
        mask = with_shape(mask, unstretched(dims_of(mask), scores))
    attention = scaled_dot_product_attention(
        current_builder(), query, key, value, mask=mask, causal=is_causal, scale=scale, safe_softmax=True
    )
    return attention.as_call()


@converts("_scaled_dot_product_flash_attention_for_cpu")
def _flash_attention(
    call: AtenCall, query: Expr, key: Expr, value: Expr, dropout_p: float, is_causal: bool, **options: Any
) -> list[Expr | None]:
    return [_attention(call, query, key, value, dropout_p=dropout_p, is_causal=is_causal, **options), None]


@converts("_scaled_dot_product_flash_attention")
def _gpu_flash_attention(
    call: AtenCall,
    query: Expr,
    key: Expr,
    value: Expr,
    dropout_p: float,
    is_causal: bool,
    _debug: bool,
    scale: float | None,
) -> list[Expr | None]:
    if is_causal and not same_extent(dims_of(query)[-2], dims_of(key)[-2]):
        raise ValueError("PyTorch's releases align its causal mask differently; call scaled_dot_product_attention")
    return _gpu_attention(call, query, key, value, None, False, dropout_p, is_causal, scale=scale)


@converts("_scaled_dot_product_efficient_attention _scaled_dot_product_cudnn_attention")
def _gpu_attention(
    call: AtenCall,
    query: Expr,
    key: Expr,
    value: Expr,
    bias: Expr | None,
    _log_sum_exp: bool,
    dropout_p: float,
    is_causal: bool,
    _debug: bool = False,
    *,
    scale: float | None,
) -> list[Expr | None]:
    """What attention becomes when a program on a GPU is decomposed. The other results are for gradients."""
    result = _attention(call, query, key, value, bias, dropout_p, is_causal, scale)
    return [result, *[None] * (len(call.node.meta["val"]) - 1)]


@converts("native_layer_norm")
def _layer_norm(
    call: AtenCall, x: Expr, shape: list[int], weight: Expr, bias: Expr, epsilon: float
) -> list[Expr | None]:
    first = x.ty.ndim - len(shape)
    result = norms.layer_norm(x, first, weight, bias, epsilon)
    return [result, *_statistics(call, x, [*dims_of(x)[:first], size_of(dims_of(x)[first:])], epsilon)]


@converts("native_group_norm")
def _group_norm(call: AtenCall, x: Expr, weight: Expr, bias: Expr, *sizes: Any) -> list[Expr | None]:
    _batch, channels, pixels, groups, epsilon = sizes
    result = norms.group_norm(x, groups, weight, bias, epsilon)
    return [result, *_statistics(call, x, [dims_of(x)[0], groups, channels // groups * pixels], epsilon)]


def _statistics(call: AtenCall, x: Expr, rows: list[Any], epsilon: float) -> list[Expr | None]:
    """The mean and the inverse deviation of each row, if the program reads either."""
    if not (call.is_used(1) or call.is_used(2)):
        return [None, None]
    statistics = norms.mean_and_inverse_deviation(reshaped(x, rows), [len(rows) - 1], epsilon)
    return [reshaped(each, call.extents.shape(call.node.meta["val"][1])) for each in statistics]


@converts("_native_batch_norm_legit_no_training")
def _batch_norm(
    call: AtenCall, x: Expr, weight: Expr, bias: Expr, mean: Expr, variance: Expr, _momentum: float, epsilon: float
) -> list[Expr | None]:
    return [norms.batch_norm(x, weight, bias, mean, variance, epsilon), None, None]
