"""Weights that are stored apart from the library, so that their values are known only when it is loaded.

Such a weight is a call of `stored_weight`. Where constant folding would compute a new constant from it, it makes a call
of `deferred_weight`, which carries the computation as its recipe. Neither is a constant, so no pass can read a value.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn, TypeAlias

import numpy as np
import tvm
from numpy.lib.mixins import NDArrayOperatorsMixin
from tvm import relax

from tcsched._tvm.aliases import Expr
from tcsched._tvm.operators import define_operator

STORED, _DEFERRED = "relax.stored_weight", "relax.deferred_weight"
NARROWED = "relax.narrowed_weight"  # in a recipe: a cast to float16, which refuses a value that would overflow
IF_FITTING = "relax.weight_if_fitting"  # in a recipe: its first operand, refused if the second would overflow float16
_RESHAPES = ("relax.reshape", "relax.expand_dims", "relax.squeeze", "relax.flatten")
_CASTS = ("relax.astype", NARROWED)
_MOVES = (*_RESHAPES, "relax.permute_dims", "relax.broadcast_to", "relax.concat", "relax.strided_slice", "relax.repeat")
_SAME_NAME = ("add", "subtract", "multiply", "divide", "negative", "sqrt", "isfinite", "left_shift", "right_shift")
_UFUNCS = {name: getattr(relax.op, name) for name in (*_SAME_NAME, "bitwise_and", "bitwise_or", "bitwise_xor")}


def stored_weight(name: str, shape: Sequence[int], dtype: str) -> Expr:
    kind = relax.TensorType(list(shape), dtype)
    return relax.Call(tvm.ir.Op.get(STORED), [tvm.ir.StringImm(name)], ty_args=[kind], ret_ty=kind)


def is_deferred(value: object) -> bool:
    return operator_of(value) in (STORED, _DEFERRED)


def operator_of(value: object) -> str:
    return value.op.name if isinstance(value, relax.Call) and isinstance(value.op, tvm.ir.Op) else ""


def recipe_of(weight: Expr) -> Expr:
    """Of a deferred weight: typed calls, nested, whose leaves are stored weights and constants."""
    return weight if operator_of(weight) == STORED else weight.attrs["recipe"]


def operands_of(recipe: Expr) -> list[Expr]:
    """The tensors that the last step of a recipe reads."""
    parts = (part for arg in getattr(recipe, "args", ()) for part in getattr(arg, "fields", [arg]))
    return [part for part in parts if isinstance(part.ty, relax.TensorType)]


@dataclass(frozen=True, eq=False)
class DeferredArray(NDArrayOperatorsMixin):
    """A deferred weight with NumPy's interface, so that a pass transforms it with the code that it has for a constant.

    Each step only lengthens the recipe. Transposes and reshapes are merged, and come before casts, so that equal
    layouts have equal recipes, and a weight that ends in the layout that it is stored in needs no kernel.
    """

    recipe: Expr

    @staticmethod
    def of(call: Expr) -> "DeferredArray":
        """The result of a call whose operands are recipes."""
        result, name = DeferredArray(_typed(call)), operator_of(call)
        if name in _RESHAPES:
            return result._operand.reshape(result.shape)
        if name == "relax.permute_dims":
            return result._operand.transpose(result._axes)
        return result._operand.astype(result.dtype) if name == "relax.astype" else result

    def as_call(self) -> Expr:
        if operator_of(self.recipe) == STORED:
            return self.recipe
        attrs, kind = tvm.ir.make_node("ir.DictAttrs", recipe=self.recipe), self.recipe.ty
        return relax.Call(tvm.ir.Op.get(_DEFERRED), [], attrs, [kind], ret_ty=kind)

    @functools.cached_property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(int, self.recipe.ty.shape.values))

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(str(self.recipe.ty.dtype))

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def T(self) -> "DeferredArray":
        return self.transpose()

    def __len__(self) -> int:
        return self.shape[0]

    def reshape(self, *shape: Any) -> "DeferredArray":
        shape = _like(self).reshape(*shape).shape
        if shape == self.shape:
            return self
        if operator_of(self.recipe) == "relax.reshape":
            return self._operand.reshape(shape)
        if operator_of(self.recipe) in _CASTS:
            return self._cast_of(self._operand.reshape(shape))
        return _applied(relax.op.reshape, self, shape)

    def transpose(self, *axes: Any) -> "DeferredArray":
        order = [int(axis) % self.ndim for axis in np.ravel(axes)] if axes else list(reversed(range(self.ndim)))
        if (moved := [axis for axis in order if self.shape[axis] != 1]) == sorted(moved):
            return self.reshape([self.shape[axis] for axis in order])
        if operator_of(self.recipe) == "relax.permute_dims":
            return self._operand.transpose([self._axes[axis] for axis in order])
        if operator_of(self.recipe) in _CASTS:
            return self._cast_of(self._operand.transpose(order))
        return _applied(relax.op.permute_dims, self, order)

    def astype(self, dtype: Any) -> "DeferredArray":
        if self.dtype == dtype:
            return self
        # A cast between floats and integers rounds otherwise than a cast within either kind.
        if self._is_widened and (self._operand.dtype.kind in "iu") == (self.dtype.kind in "iu"):
            return self._operand.astype(dtype)
        return _applied(relax.op.astype, self, np.dtype(dtype).name)

    def narrowed(self) -> "DeferredArray":
        """As float16. A checkpoint in which that makes a finite value infinite is refused."""
        if self.is_exactly("float16"):
            return self.astype("float16")
        return DeferredArray(_typed(relax.Call(tvm.ir.Op.get(NARROWED), [self.recipe])))

    def if_fitting(self, values: "DeferredArray") -> "DeferredArray":
        """Itself. A checkpoint is refused if one of `values`, which broadcast to it, would overflow float16."""
        return DeferredArray(_typed(relax.Call(tvm.ir.Op.get(IF_FITTING), [self.recipe, values.recipe])))

    def is_exactly(self, dtype: str) -> bool:
        """Whether this dtype holds its values, whatever the checkpoint is."""
        name = operator_of(self.recipe)
        if np.can_cast(self.dtype, dtype):
            return True
        if isinstance(self.recipe, tvm.ir.GenericConst):
            values = self.recipe.value.numpy()
            with np.errstate(all="ignore"):
                return np.array_equal(values.astype(dtype), values)
        keeps_values = name in _MOVES or self._is_widened or (name == "relax.negative" and "float" in dtype)
        return keeps_values and all(DeferredArray(each).is_exactly(dtype) for each in operands_of(self.recipe))

    def __getitem__(self, index: slice | tuple[slice, ...]) -> "DeferredArray":
        result = self
        for axis, part in enumerate(index if isinstance(index, tuple) else (index,)):
            start, stop, step = part.indices(self.shape[axis])
            if step < 0:
                result = _take(result, np.arange(start, stop, step), axis)
            elif (start, stop, step) != (0, self.shape[axis], 1):
                result = _applied(relax.op.strided_slice, result, [axis], [start], [stop], [step])
        return result

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **options: Any) -> Any:
        if ufunc.__name__ not in _UFUNCS or method != "__call__" or options:
            return NotImplemented
        return _applied(_UFUNCS[ufunc.__name__], *_promoted(operands))

    def __array_function__(self, function: Any, _types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return _FUNCTIONS[function](*args, **kwargs) if function in _FUNCTIONS else NotImplemented

    def __array__(self, *_: object, **__: object) -> NoReturn:
        raise TypeError("the values of a weight that is stored apart are not known while compiling")

    __bool__ = __array__

    @property
    def _operand(self) -> "DeferredArray":
        return DeferredArray(self.recipe.args[0])

    @property
    def _axes(self) -> list[int]:
        axes = self.recipe.attrs.axes
        return [int(axis) % self.ndim for axis in (reversed(range(self.ndim)) if axes is None else axes)]

    @property
    def _is_widened(self) -> bool:
        if operator_of(self.recipe) != "relax.astype":
            return False
        source = self._operand.dtype
        return np.can_cast(source, self.dtype) and source.itemsize < self.dtype.itemsize

    def _cast_of(self, operand: "DeferredArray") -> "DeferredArray":
        return operand.narrowed() if operator_of(self.recipe) == NARROWED else operand.astype(self.dtype)


Weight: TypeAlias = Any  # a NumPy array or a DeferredArray


def is_weight(value: object) -> bool:
    return isinstance(value, np.ndarray | DeferredArray)


def _typed(call: Expr) -> Expr:
    def leaf(arg: Expr) -> Expr:
        if isinstance(arg, relax.Tuple):
            return relax.Tuple(list(map(leaf, arg.fields)))
        return relax.Var("operand", arg.ty) if isinstance(arg, relax.Call) else arg

    kind = relax.BlockBuilder().normalize(relax.Call(call.op, list(map(leaf, call.args)), call.attrs, call.ty_args)).ty
    return relax.Call(call.op, call.args, call.attrs, call.ty_args, ret_ty=kind)


def _applied(operator: Callable[..., Expr], *args: Any) -> DeferredArray:
    return DeferredArray(_typed(operator(*(_as_recipe(arg) if is_weight(arg) else arg for arg in args))))


def _as_recipe(weight: Weight) -> Expr:
    is_known = isinstance(weight, np.ndarray)
    return relax.const(tvm.runtime.tensor(np.asarray(weight, order="C"))) if is_known else weight.recipe


def _like(weight: DeferredArray) -> np.ndarray:
    """An array of its shape that takes no memory, on which NumPy works out a result's shape."""
    return np.broadcast_to(np.False_, weight.shape)


def _promoted(operands: Sequence[Any]) -> list[Weight]:
    dtype = np.result_type(*(each.dtype if is_weight(each) else each for each in operands))
    return [each.astype(dtype) if is_weight(each) else np.asarray(each, dtype) for each in operands]


def _broadcast_to(weight: DeferredArray, shape: Any) -> DeferredArray:
    like = np.broadcast_to(_like(weight), shape)
    return (
        weight.reshape(like.shape) if like.size == weight.size else _applied(relax.op.broadcast_to, weight, like.shape)
    )


def _take(weight: DeferredArray, indices: np.ndarray, axis: int) -> DeferredArray:
    return _applied(relax.op.take, weight, np.asarray(np.arange(weight.shape[axis])[indices]), axis)


def _concatenate(parts: Sequence[Weight], axis: int = 0) -> DeferredArray:
    return _applied(relax.op.concat, list(map(_as_recipe, _promoted(parts))), axis)


def _sum(weight: DeferredArray, axis: int | Sequence[int], dtype: Any, keepdims: bool = False) -> DeferredArray:
    return _applied(relax.op.sum, weight.astype(dtype), np.ravel(axis).tolist(), keepdims)


def _tensordot(weight: DeferredArray, matrix: np.ndarray, axes: tuple[int, int]) -> DeferredArray:
    """For short sums, since it multiplies element by element."""
    last = weight.transpose([*(axis for axis in range(weight.ndim) if axis != axes[0]), axes[0]])
    products = np.expand_dims(last, -1) * np.moveaxis(matrix, axes[1], 0)
    return _sum(products, -2, products.dtype)


_FUNCTIONS: dict[Any, Callable[..., DeferredArray]] = {
    np.broadcast_to: _broadcast_to,
    np.concatenate: _concatenate,
    np.expand_dims: lambda weight, axis: weight.reshape(np.expand_dims(_like(weight), axis).shape),
    np.pad: lambda weight, widths: _applied(relax.op.nn.pad, weight, np.ravel(widths).tolist()),
    np.repeat: lambda weight, repeats, axis=None: _applied(relax.op.repeat, weight, repeats, axis),
    np.sum: _sum,
    np.take: _take,
    np.tensordot: _tensordot,
    np.where: lambda condition, *choices: _applied(relax.op.where, condition, *_promoted(choices)),
}

define_operator("stored_weight")
define_operator("deferred_weight")
define_operator("weight_if_fitting", lambda call: call.args[0].ty)
define_operator("narrowed_weight", lambda call: relax.TensorType(call.args[0].ty.shape, "float16"))
