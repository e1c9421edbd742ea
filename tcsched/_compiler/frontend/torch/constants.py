"""What depends on no input is computed by PyTorch itself, on import, whatever its operators are."""

from typing import Any

import ml_dtypes
import numpy as np
import torch
from torch import fx
from torch.utils import _pytree as pytree
from tvm import relax

from tcsched._compiler.frontend.ops.tensors import expanded
from tcsched._compiler.frontend.torch.call import CONVERTERS, dtype_name
from tcsched._compiler.graph.exprs import LARGE_ELEMENTS, as_constant, is_numpy_dtype, named_constant
from tcsched._tvm.aliases import Expr


def is_random(op: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(op, "tags", ())


def can_evaluate(op: Any, arguments: Any) -> bool:
    leaves = pytree.tree_leaves(arguments)
    if getattr(op, "namespace", None) not in ("aten", "prims", "quantized_decomposed") or is_random(op):
        return False
    if any(isinstance(leaf, relax.Expr) for leaf in leaves):
        return False
    # The int8 passes must see a quantized weight as it is. `empty` would differ from one import to the next, and a
    # `full` need not be written out.
    is_quantized = any(getattr(leaf, "dtype", None) in (torch.int8, torch.uint8) and leaf.ndim > 1 for leaf in leaves)
    return op not in CONVERTERS or not (is_quantized or "empty" in op.__name__ or "full" in op.__name__)


def evaluate(node: fx.Node, args: Any, kwargs: dict[str, Any]) -> Any:
    on_cpu = {**kwargs, "device": "cpu"} if "device" in kwargs else kwargs
    with torch.no_grad():
        return node.target(*args, **on_cpu)


def is_supported(dtype: torch.dtype) -> bool:
    return dtype == torch.bfloat16 or is_numpy_dtype(dtype_name(dtype))


def require_dtype(dtype: torch.dtype) -> None:
    if not is_supported(dtype):
        raise ValueError(f"{dtype_name(dtype)} tensors are not supported")


def as_relax(tensor: torch.Tensor, name: str | None) -> Expr:
    """An expanded tensor is stored once, and broadcast."""
    require_dtype(tensor.dtype)
    tensor = tensor.to_dense().resolve_neg()
    stored = tensor[tuple(slice(None if stride else 1) for stride in tensor.stride())] if _is_large(tensor) else tensor
    array = as_array(stored)
    # `x @ weight.T` is a view of the weight, and kernels want just that layout.
    is_transposed = array.ndim == 2 and array.size >= LARGE_ELEMENTS and tensor.is_floating_point()
    if is_transposed := is_transposed and array.T.flags.c_contiguous and not array.flags.c_contiguous:
        array = array.T
    constant = as_constant(array) if name is None else named_constant(array, name)
    return expanded(relax.op.permute_dims(constant) if is_transposed else constant, list(tensor.shape))


def as_array(tensor: torch.Tensor) -> np.ndarray:
    is_bfloat16 = tensor.dtype == torch.bfloat16
    return tensor.view(torch.int16).numpy().view(ml_dtypes.bfloat16) if is_bfloat16 else tensor.numpy()


def _is_large(tensor: torch.Tensor) -> bool:
    """A mask or an index stays one constant, whose values a converter can read."""
    return tensor.is_floating_point() and tensor.numel() > 2**16
