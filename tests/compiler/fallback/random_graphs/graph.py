"""One random graph in the making: its Relax bindings, and beside each the way to evaluate it."""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import tvm
from tvm import relax

from tcsched._compiler.graph.exprs import dims_of, dtype_of
from tests.compiler.fallback.random_graphs import bounds

_SHORT = (1, 1, 1, 2, 3, 3, 4, 5, 6, 7, 8, 8, 9, 12, 16, 16, 17, 24, 31, 32, 33)
_MEDIUM = (40, 48, 63, 64, 65, 96, 128, 130, 256, 257, 384, 768, 1000, 1024, 1031)
_LONG = (2048, 4099, 8192, 20000, 33001, 65536, 140001)
MOST_ELEMENTS = 150_000


class DoesNotFit(Exception):
    """The operator that was drawn cannot take the operand that was."""


def require(condition):
    if not condition:
        raise DoesNotFit


@dataclass(eq=False)
class Node:
    name: str
    expr: relax.Expr
    operands: tuple["Node", ...]
    evaluate: Callable  # from its operands' bounded values; for an input, an array from the run's number
    sizes: tuple[int, ...]  # with each dynamic axis at its least

    dims = property(lambda self: dims_of(self.expr))
    dtype = property(lambda self: dtype_of(self.expr))
    rank = property(lambda self: len(self.sizes))

    def is_static(self, *axes):
        return all(isinstance(self.dims[axis], int) for axis in axes)


class RandomGraph:
    def __init__(self, seed, builder):
        self.seed, self.builder, self.random = seed, builder, random.Random(seed)
        self.nodes, self.inputs, self.outputs = [], [], []
        self.axes = {}  # each dynamic one's sizes, one for each run
        self.upper_bounds = {}  # of some of them, by name
        self.narrowed = set()  # the float32 nodes that `--cast float16` may round
        self.dynamic_share = self.choice(0, 0, 0.5)
        self.data = self.choice("normal", "normal", "normal", "integers", "integers", "offset")
        self.has_specials = self.chance(0.35)

    def choice(self, *options):
        return self.random.choice(options)

    def chance(self, probability):
        return self.random.random() < probability

    def extent(self, most=33):
        return self.random.choice([size for size in _SHORT + _MEDIUM * (most > 33) if size <= most])

    def shape(self):
        """Mostly small, with at most one long axis."""
        rank = self.choice(1, 2, 2, 2, 3, 3, 3, 4, 4, 4, 4, 5)
        sizes, most = [], self.choice(500, 3000, 3000, 12000)
        if rank < 4 and self.chance(0.15):
            sizes, most = [self.choice(*_LONG)], MOST_ELEMENTS // 2
        while len(sizes) < rank:
            room = most // math.prod(sizes)
            sizes.append(self.extent(max(1, min(room, 1031 if rank < 4 else 64))))
        if not self.chance(0.4):
            self.random.shuffle(sizes)
        return sizes[::-1]

    def dynamic(self, sizes):
        """Dims for these sizes, of which some are read at run time."""
        dims = list(sizes)
        for axis, size in enumerate(sizes):
            if len(self.axes) < 2 and self.chance(self.dynamic_share):
                dims[axis] = tvm.tirx.Var(f"n{self.seed}_{len(self.axes)}", "int64")
                # The second run changes whether the extent is aligned.
                may_align = size % 4 and (size > 8 or math.prod(sizes) < 1000)
                self.axes[dims[axis]] = (size, size + (-size % 8 if may_align else 1))
                if self.chance(0.5):
                    self.upper_bounds[dims[axis].name] = self.axes[dims[axis]][1] * self.choice(1, 1, 3, 100)
        return dims

    def sizes_of(self, dims, run=0):
        return tuple(_size(dim, {axis: sizes[run] for axis, sizes in self.axes.items()}) for dim in dims)

    def least_sizes(self, dims):
        return tuple(map(min, zip(*(self.sizes_of(dims, run) for run in self.runs), strict=True)))

    def _array(self, key, shape, dtype, specials):
        generator = np.random.default_rng([self.seed, key])
        if dtype == "bool":
            mask = generator.random(shape) < 0.7
            return np.asarray(mask & (generator.random((*shape[:-1], 1)) < 0.9) if shape else mask)
        values = generator.integers(-3, 4, shape) if self.data == "integers" else generator.standard_normal(shape)
        # Far from 0, a variance in one pass cancels, and a softmax that keeps its maximum overflows.
        offset = (1000, 30)[self.seed % 2] if self.data == "offset" and not key else 0
        array = np.array(values + offset, dtype)
        for _ in range(generator.integers(1, 4) if specials and array.size > 1 else 0):
            index = tuple(generator.integers(shape))
            is_row = array.ndim > 1 and generator.random() < 0.3
            array[index[:-1] if is_row else index] = generator.choice([np.nan, np.inf, -np.inf, -np.inf])
        return array

    def input(self, dims, dtype, *, finite=False, array=None):
        key, specials = len(self.nodes), self.has_specials and not finite

        def evaluate(run):
            return self._array(key, self.sizes_of(dims, run), dtype, specials) if array is None else array

        return self.add_input(dims, dtype, evaluate)

    def add_input(self, dims, dtype, evaluate):
        var = relax.Var(f"x{self.seed}_{len(self.inputs)}", relax.TensorType(dims, dtype))
        self.inputs.append(Node("input", var, (), evaluate, self.least_sizes(dims)))
        self.nodes.append(self.inputs[-1])
        return self.nodes[-1]

    def constant(self, array):
        self.nodes.append(Node("constant", relax.const(array, str(array.dtype)), (), lambda _: array, array.shape))
        return self.nodes[-1]

    def weight(self, sizes, dtype):
        """Finite, and mostly constant."""
        if self.chance(0.15):
            return self.input(list(sizes), dtype, finite=True)
        return self.constant(self._array(len(self.nodes), tuple(sizes), dtype, specials=False))

    def broadcasting_to(self, x, dtype):
        """An earlier value of the same shape, or a new tensor that lacks some of the axes."""
        twins = [node for node in self.nodes if node.dtype == dtype and _broadcasts(node.dims, x.dims)]
        if (twins := [node for node in twins if node is not x and node.name != "constant"]) and self.chance(0.5):
            return self.choice(*twins)
        dropped = self.choice(0, 0, 0.5)
        dims = [dim if self.can_declare(dim) and not self.chance(dropped) else 1 for dim in x.dims]
        dims = dims[self.choice(0, 0, self.random.randint(0, x.rank), max(x.rank - 1, 0)) :]
        if all(isinstance(dim, int) for dim in dims) and self.chance(0.3):
            return self.constant(self._array(len(self.nodes), tuple(dims), dtype, specials=False))
        return self.input(dims, dtype)

    def can_declare(self, dim):
        """Whether an input can have this extent."""
        return isinstance(dim, int) or any(dim.same_as(axis) for axis in self.axes)

    def add(self, name, build, evaluate, *operands):
        """`build` makes the Relax call from the operands' expressions."""
        expr = self.builder.emit(build(*(operand.expr for operand in operands)))
        self.nodes.append(Node(name, expr, operands, evaluate, self.least_sizes(dims_of(expr))))
        return self.nodes[-1]

    def choose_outputs(self, share):
        """Each result that nothing reads, and this share of the others."""
        read = {operand for node in self.nodes for operand in node.operands}
        self.outputs = [node for node in self.nodes if node.operands and (node not in read or self.chance(share))]

    @property
    def runs(self):
        return range(2 if self.axes else 1)

    def feeds(self, run):
        return {node.expr.name: node.evaluate(run) for node in self.inputs}

    def expected(self, run):
        values = {}
        for node in self.nodes:
            if node.operands:
                value = bounds.rounded(node.evaluate(*map(values.get, node.operands)), node.dtype)
            else:
                value = bounds.exact(node.evaluate(run))
            values[node] = bounds.rounded(value, "float16") if node in self.narrowed else value
        return [values[node] for node in self.outputs]


def _size(dim, sizes):
    if isinstance(dim, int):
        return dim
    analyzer = tvm.sym.Analyzer()
    for axis, size in sizes.items():
        analyzer.bind(axis, tvm.tirx.IntImm("int64", size))
    return analyzer.simplify(dim).value


def _broadcasts(dims, to):
    pairs = zip(reversed(dims), reversed(to), strict=False)
    return len(dims) <= len(to) and all(str(dim) in ("1", str(other)) for dim, other in pairs)
