"""A random graph around tensor-core operators: its precision, its small shapes and its data."""

import math

import numpy as np
import tvm

from tests.compiler.fallback.random_graphs.graph import RandomGraph

# A dynamic length's size in each run, and its upper bound. Beyond 16 rows, each range of sizes has a kernel to compile.
_LENGTHS = (
    *[((1, 2, 3, 8, 10, 15), 16)] * 5,
    ((1, 2, 5, 10, 16, 37), 40),
    ((1, 2, 9, 16, 35, 70), None),
)
_BATCHES = (((1, 2, 3, 1, 2, 4), 4),)
_MOST_ELEMENTS = 60_000  # in any run, which lets a convolution take every first input


def gpu_for(seed):
    return ("a100", "h100", "t4", "b200")[seed // 10 % 4]


class TensorCoreGraph(RandomGraph):
    def __init__(self, seed, builder):
        super().__init__(seed, builder)
        # The GEMMs take float16, QDQ pairs, float32 under `--cast float16`, or float32, which is declined.
        (self.precision,) = self.random.choices(("float16", "int8", "cast", "float32"), (56, 25, 15, 4))
        self.data = self.choice("normal", "normal", "integers")
        self.has_specials = self.precision == "float16" and self.chance(0.1)
        self.constant_share = self.choice(1, 1, 0, 0.5)  # of the weights
        # The cost model gives most shapes this small to mma.
        (self.pinned,) = self.random.choices(((), ("wgmma", "tcgen05", "grouped"), ("wmma",)), (30, 65, 5))
        self.packs_weights = self.precision == "float16" and seed % 4 == 0 and gpu_for(seed) != "t4"
        self.illegal = 0  # the GEMMs that the docs keep off tensor cores
        self.units = {}  # the scale of each dequantized node, where it is a constant

    @property
    def dtype(self):
        return "float16" if self.precision == "float16" else "float32"

    @property
    def runs(self):
        """A static graph runs twice too, on other values, since its second call replays a CUDA graph."""
        return range(6 if self.axes else 2)

    def extent(self, most=33):
        """Mostly aligned, as TMA needs."""
        return self.random.choice([size for size in (1, 3, 5, 8, 8, 16, 16, 16, 16, 20, 32, 32) if size <= most])

    def length(self, *static):
        return self._axis(_LENGTHS) if self.chance(self.dynamic_share) else self.choice(*static)

    def batch(self):
        return self._axis(_BATCHES) if self.chance(self.dynamic_share / 4) else self.choice(1, 1, 2, 3)

    def _axis(self, options):
        sizes, bound = self.choice(*options)
        axis = tvm.tirx.Var(f"n{self.seed}_{len(self.axes)}", "int64")
        self.axes[axis] = tuple(self.random.sample(sizes, len(sizes))) if self.axes else sizes
        if bound:
            self.upper_bounds[axis.name] = bound
        return axis

    def is_small(self, dims):
        return all(math.prod(self.sizes_of(dims, run)) <= _MOST_ELEMENTS for run in self.runs)

    def input(self, dims, dtype, *, finite=False, array=None):
        key, specials = len(self.nodes), self.has_specials and not finite

        def evaluate(run):
            return self._array(key + 1000 * run, self.sizes_of(dims, run), dtype, specials) if array is None else array

        return self.add_input(dims, dtype, evaluate)

    def parameter(self, dims, dtype, values, *, is_constant=None):
        """A constant or an input. `values` makes its array from a NumPy generator and a shape."""
        key = len(self.nodes)

        def evaluate(run):
            return np.array(values(np.random.default_rng([self.seed, key, run]), self.sizes_of(dims, run)), dtype)

        is_constant = self.chance(self.constant_share) if is_constant is None else is_constant
        if is_constant and all(isinstance(dim, int) for dim in dims):
            return self.constant(evaluate(0))
        return self.add_input(dims, dtype, evaluate)

    def weight(self, sizes, dtype, terms=1):
        """A sum of `terms` products with it is about as large as its other factors, unless the data are integers."""

        def values(generator, shape):
            return (
                generator.integers(-2, 3, shape) if self.data == "integers" else generator.normal(0, terms**-0.5, shape)
            )

        return self.parameter(list(sizes), dtype, values)

    def scalar(self, value, dtype):
        return self.constant(np.array(value, dtype))

    def run_time_scalar(self, about, dtype, dims=()):
        def values(generator, shape):
            return about * generator.choice((0.5, 1, 2) if self.data == "integers" else (0.7, 1.1, 1.3), shape)

        return self.parameter(list(dims), dtype, values, is_constant=False)
