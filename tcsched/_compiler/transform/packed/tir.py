"""Finding a weight that a PrimFunc dequantizes, as MLC's group quantization and AWQ do with `te.compute`.

The stages are inlined into one formula for an element, and each index in it is proved to be what the layout says.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import tvm
import tvm_ffi
from tvm import relax, s_tir, tirx

from tcsched._base.dtypes import BITS
from tcsched._compiler.graph.bit_fields import unpack
from tcsched._compiler.graph.exprs import dims_of, dtype_of, is_static, op_name, same_shape, shape_of, simplified
from tcsched._compiler.graph.layouts import permuted_weight
from tcsched._compiler.graph.packed import packed_from
from tcsched._compiler.graph.rewrite import Graph, rewrite
from tcsched._tvm.aliases import Dim, Expr, PrimExpr, PrimFunc, Stmt, Var
from tcsched._tvm.walks import substituted

_WORDS = ("uint8", "uint16", "uint32")
_BITS_BY_MASK = {3: 2, 15: 4, 255: 8}


class _OtherFormula(Exception):
    """The function is not one of these dequantizations."""


def keep_packed_in_tir(mod: tvm.IRModule) -> tvm.IRModule:
    def rule(graph: Graph, var: Expr, call: Expr) -> Expr | None:
        if op_name(call) != "call_tir" or len(shape_of(var) or ()) != 2:
            return None
        function, args = mod[call.args[0]], list(getattr(call.args[1], "fields", ()))
        if not isinstance(function, tirx.PrimFunc) or not any(dtype_of(arg) in _WORDS for arg in args):
            return None
        try:
            return _Reader(graph, function, args, var).weight()
        except _OtherFormula:
            return None

    return rewrite(mod, rule)


def _require(condition: object) -> None:
    if not condition:
        raise _OtherFormula


@dataclass(frozen=True, eq=False)
class _Stage:
    axes: list[Var]
    value: PrimExpr


def _stages(function: PrimFunc) -> dict[Expr, _Stage]:
    """By the buffer that each writes, every element once."""
    body = function.body
    if isinstance(body, s_tir.SBlockRealize) and not body.block.iter_vars and not body.block.match_buffers:
        body = body.block.body
    stages: dict[Expr, _Stage] = {}
    for nest in body.seq if isinstance(body, tirx.SeqStmt) else [body]:
        buffer, stage = _stage(nest, stages)
        _require(buffer not in stages)
        stages[buffer] = stage
    return stages


def _stage(nest: Stmt, earlier: dict[Expr, _Stage]) -> tuple[Expr, _Stage]:
    """With the earlier stages inlined."""
    loops = []
    while isinstance(nest, tirx.For) and same_shape([nest.min], [0]) and nest.step is None:
        loops.append(nest)
        nest = nest.body
    _require(isinstance(nest, s_tir.SBlockRealize) and isinstance(nest.predicate, tirx.IntImm) and nest.predicate.value)
    store, axes = nest.block.body, [axis.var for axis in nest.block.iter_vars]
    _require(isinstance(store, tirx.BufferStore) and nest.block.init is None and not nest.block.match_buffers)
    _require(_are_same(nest.iter_values, [loop.loop_var for loop in loops]) and _are_same(store.indices, axes))
    _require(same_shape([loop.extent for loop in loops], list(store.buffer.ty.shape)))

    def inlined(load: PrimExpr) -> PrimExpr:
        if (stage := earlier.get(load.source)) is None:
            return load
        pairs = zip(stage.axes, load.indices, strict=True)
        return substituted(stage.value, {axis: index.astype(axis.ty.dtype) for axis, index in pairs})

    return store.buffer, _Stage(axes, tvm_ffi.structural_map(store.value, (tvm.ir.TensorLoad, inlined), order="post"))


def _are_same(first: Iterable[PrimExpr], second: Iterable[PrimExpr]) -> bool:
    first, second = list(first), list(second)
    return len(first) == len(second) and all(one.same_as(other) for one, other in zip(first, second, strict=True))


@dataclass(frozen=True, eq=False)
class _Matrix:
    """Element (i, j) of the result reads `tensor[i // steps[0], j // steps[1]]`, or its transpose's."""

    tensor: Expr
    steps: list[int]
    is_transposed: bool


class _Reader:
    """Of `(field − zero_point) × scale`. Its methods raise `_OtherFormula`."""

    def __init__(self, graph: Graph, function: PrimFunc, args: list[Expr], result: Expr) -> None:
        self._graph, self._shape, self._dtype = graph, dims_of(result), dtype_of(result)
        params, stages = list(function.params), _stages(function)
        outputs = [param for param in params if param in stages]
        _require(len(outputs) == 1 and self._dtype in ("float16", "bfloat16", "float32"))
        self._tensors = dict(zip(params, args, strict=False))
        self._stage, self._analyzer = stages[outputs[0]], tvm.sym.Analyzer()
        _require(outputs[0] not in self._tensors and len(self._stage.axes) == 2)
        for axis, extent in zip(self._stage.axes, self._shape, strict=True):
            self._analyzer.update(axis, tvm.sym.ConstIntBound(0, extent - 1 if isinstance(extent, int) else 2**31))

    def weight(self) -> Expr:
        product = self._stage.value
        _require(isinstance(product, tirx.Mul))
        difference, scale = (product.b, product.a) if isinstance(product.b, tirx.Sub) else (product.a, product.b)
        _require(isinstance(difference, tirx.Sub))
        scales = self._load(scale)
        # The rows of a packed weight lie across the axis that is cut into blocks.
        order = [0, 1] if scales.steps[0] == 1 else [1, 0]
        (n, k), (down, block) = ([each[axis] for axis in order] for each in (self._shape, scales.steps))
        _require(down == 1 and is_static([k]))
        integers, bits = self._fields(difference.a, order, [1, 1], [n, k])
        by_block = [n, -(-k // block)]
        if isinstance(difference.b, tirx.FloatImm):
            _require(difference.b.value in range(2**bits))
            zero_points: Expr | int = int(difference.b.value)
        else:
            zero_points, zero_bits = self._fields(difference.b, order, scales.steps, by_block)
            _require(zero_bits == bits)
        matrices = integers, bits, block, self._cut(self._oriented(scales, order), by_block), zero_points
        weight = packed_from(self._graph.emit, *matrices, dtype=self._dtype, in_float32=False)
        return weight.as_call() if order == [0, 1] else weight.transposed()

    def _fields(self, expr: PrimExpr, order: list[int], steps: list[int], shape: list[Dim]) -> tuple[Expr, int]:
        """Of `float((word >> shift) & mask)`, which changes once in `steps`. They come with their bits."""
        _require(isinstance(expr, tirx.Cast) and type(masked := expr.value).__name__ == "BitwiseAnd")
        _require(type(masked.a).__name__ == "RShift" and isinstance(masked.b, tirx.IntImm))
        words, bits = self._load(masked.a.a), _BITS_BY_MASK.get(masked.b.value, 0)
        _require(bits and dtype_of(words.tensor) in _WORDS)
        per_word = BITS[dtype_of(words.tensor)] // bits
        # A shift is less than a word's bits, so its cast to the word's dtype changes nothing.
        shift = masked.a.b
        while isinstance(shift, tirx.Cast) and str(shift.ty.dtype) in (*_WORDS, "int32", "int64"):
            shift = shift.value
        for axis, other in ((1, 0), (0, 1)):
            if words.steps[other] != steps[other] or not self._divides_alike(axis, words, steps[axis] * per_word):
                continue
            place = self._stage.axes[axis] // steps[axis] % per_word
            # AWQ has a word's even fields in its low half.
            for is_interleaved, position in ((False, place), (True, place % 2 * (per_word // 2) + place // 2)):
                if self._are_equal(shift, position * bits):
                    fields = self._unpacked(self._oriented(words, [other, axis]), bits, is_interleaved)
                    if axis != order[1]:
                        fields = self._graph.emit(relax.op.permute_dims(fields))
                    return self._cut(fields, shape), bits
        raise _OtherFormula

    def _divides_alike(self, axis: int, matrix: _Matrix, step: int) -> bool:
        index = self._stage.axes[axis]
        return self._are_equal(index // matrix.steps[axis], index // step)

    def _are_equal(self, first: PrimExpr, second: PrimExpr) -> bool:
        return bool(self._analyzer.can_prove_equal(first.astype("int64"), second.astype("int64")))

    def _unpacked(self, words: Expr, bits: int, is_interleaved: bool) -> Expr:
        (rows, count), per_word = dims_of(words), BITS[dtype_of(words)] // bits
        fields = self._graph.emit(unpack(words, bits, simplified(count * per_word)))
        if not is_interleaved:
            return fields
        halves = relax.op.reshape(fields, [rows, count, 2, per_word // 2])
        return self._graph.emit(relax.op.reshape(relax.op.permute_dims(halves, [0, 1, 3, 2]), dims_of(fields)))

    def _load(self, load: PrimExpr) -> _Matrix:
        _require(isinstance(load, tvm.ir.TensorLoad) and len(load.indices) == 2 and load.source in self._tensors)
        tensor = self._tensors[load.source]
        _require(len(shape_of(tensor) or ()) == 2)
        for is_transposed in (False, True):
            indices = list(load.indices)[:: -1 if is_transposed else 1]
            if all(steps := [self._step(axis, index) for axis, index in enumerate(indices)]):
                return _Matrix(tensor, steps, is_transposed)
        raise _OtherFormula

    def _step(self, axis: int, index: PrimExpr) -> int:
        """The number that `index` is the axis's quotient by, or 0 if there is none."""
        index, extent = self._analyzer.simplify(index), self._shape[axis]
        divisor = simplified(index.b) if isinstance(index, tirx.FloorDiv) else None
        steps = (step for step in (1, divisor, extent) if isinstance(step, int) and step > 0)
        return next((step for step in steps if self._are_equal(index, self._stage.axes[axis] // step)), 0)

    def _oriented(self, matrix: _Matrix, order: list[int]) -> Expr:
        axes = order[::-1] if matrix.is_transposed else order
        return self._graph.emit(permuted_weight(self._graph, matrix.tensor, axes))

    def _cut(self, matrix: Expr, shape: list[Dim]) -> Expr:
        """A row may be padded to whole words or blocks."""
        for axis, (own, wanted) in enumerate(zip(dims_of(matrix), shape, strict=True)):
            if not same_shape([own], [wanted]):
                _require(is_static([own, wanted]) and own > wanted)
                matrix = self._graph.emit(relax.op.strided_slice(matrix, [axis], [0], [wanted]))
        return matrix
