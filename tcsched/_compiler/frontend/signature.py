"""The entry function's inputs and outputs. A model's own names are kept as data, and never name a variable."""

import contextlib
import re
from collections.abc import Iterator, Sequence

import numpy as np
import tvm
from tvm import relax, tirx

from tcsched._base.errors import Refused, first_line
from tcsched._base.sizes import linear_size
from tcsched._compiler.frontend.ops.tensors import as_dtype, with_shape
from tcsched._compiler.frontend.relations import Relations
from tcsched._compiler.frontend.shapes import Axis
from tcsched._compiler.graph.attributes import (
    AXIS_PREFIX,
    CONDITIONS,
    DERIVED_AXES,
    INPUT_NAMES,
    LOWER_BOUNDS,
    NOT_NEGATIVE,
    OUTPUT_NAMES,
    UPPER_BOUNDS,
)
from tcsched._compiler.graph.exprs import as_constant, dims_of, dtype_of, linear_terms
from tcsched._compiler.graph.state import INITIAL_STATE, Changes
from tcsched._compiler.graph.subgraphs import subgraphs_of
from tcsched._tvm.aliases import Dim, Expr, PrimExpr
from tcsched._tvm.sizes import from_tir
from tcsched._workloads.records import MAX_EXTENT

# What TVM's converters and type rules raise when they meet something that they cannot take.
CONVERSION_ERRORS = (ValueError, TypeError, LookupError, AttributeError, AssertionError, ArithmeticError, RuntimeError)

_LONGEST_NAME = 40
_LONGEST_CAUSE = 300


class Signature:
    """Makes the entry function's parameters and run-time extents, and records them on the finished module."""

    def __init__(self) -> None:
        self.inputs: dict[str, relax.Var] = {}
        self.state: dict[str, relax.Var] = {}  # the parameters that follow the inputs
        self.initial_state: dict[str, np.ndarray] = {}  # but for zeros
        self.updated: list[relax.Var] = []  # the parameters whose new values follow the outputs
        self.growth: dict[str, tuple[Dim, int]] = {}  # as `Changes` has these two
        self.growing_axes: dict[str, int] = {}
        self.relations = Relations()
        self._extents: dict[str, tirx.Var] = {}
        self._taken: set[str] = set()

    def add_input(self, name: str, shape: Sequence[Dim], dtype: str) -> relax.Var:
        """Adding an input again gives it a new shape."""
        return self._add(self.inputs, "in_", name, shape, dtype)

    def add_state(self, name: str, shape: Sequence[Dim], dtype: str) -> relax.Var:
        return self._add(self.state, "state_", name, shape, dtype)

    def clear_state(self) -> None:
        self._taken -= {each.name for each in self.state.values()}
        self.state, self.growth = {}, {}

    def _add(self, params: dict[str, relax.Var], prefix: str, name: str, shape: Sequence[Dim], dtype: str) -> relax.Var:
        identifier = params[name].name if name in params else self._identifier(prefix, name)
        params[name] = relax.Var(identifier, relax.TensorType(list(shape), dtype))
        return params[name]

    @property
    def params(self) -> list[relax.Var]:
        return [*self.inputs.values(), *self.state.values()]

    def results(self, outputs: Sequence[Expr], new_values: Sequence[Expr]) -> list[Expr]:
        """What `build_main` takes, given the new value of each of `updated`."""
        pairs = zip(new_values, self.updated, strict=True)
        updates = [with_shape(as_dtype(new, dtype_of(param)), dims_of(param)) for new, param in pairs]
        return [relax.Tuple([*outputs, *updates])] if updates else list(outputs)

    def extent(self, axis: Axis) -> PrimExpr:
        if isinstance(axis, int):
            return tirx.IntImm("int64", axis)
        if axis.name not in self._extents:
            variable = self._extents[axis.name] = tirx.Var(self._identifier(AXIS_PREFIX, axis.name), "int64")
            self.relations.axes[variable.name] = (variable, axis)
        return self.relations.resolved(self._extents[axis.name])

    def record(self, mod: tvm.IRModule, outputs: Sequence[str]) -> tvm.IRModule:
        main, relations = mod["main"].with_attr("num_input", len(self.params)), self.relations
        axes = {name: axis for name, (_, axis) in relations.axes.items() if name not in relations.derived}
        lows = {name: axis.low for name, axis in axes.items() if axis.low is not None}
        highs = {name: axis.high for name, axis in axes.items() if axis.high is not None}
        highs |= {name: high for name, high in relations.lengths.items() if high < MAX_EXTENT}
        for key, bounds in ((LOWER_BOUNDS, lows), (UPPER_BOUNDS, highs)):
            main = main.with_attr(key, bounds) if bounds else main.without_attr(key)
            for name, function in subgraphs_of(mod).items() if bounds else ():  # for their memory plans
                mod[name] = function.with_attr(key, bounds)
        mod["main"] = main
        attrs: dict[str, object] = {INPUT_NAMES: list(self.inputs), OUTPUT_NAMES: list(outputs)}
        places = {param: at for at, param in enumerate(self.params)}
        growth = {name: (str(from_tir(length)), capacity) for name, (length, capacity) in self.growth.items()}
        names = {param.name: name for name, param in self.state.items()}
        attrs |= Changes(names, [places[param] for param in self.updated], growth, self.growing_axes).as_attrs()
        if self.initial_state:
            attrs[INITIAL_STATE] = {name: as_constant(array) for name, array in self.initial_state.items()}
        if relations.derived:
            attrs[DERIVED_AXES] = {name: _linear_text(value) for name, value in relations.derived.items()}
        if relations.not_negative:
            attrs[NOT_NEGATIVE] = list(map(_linear_text, relations.not_negative))
        if relations.conditions:
            attrs[CONDITIONS] = list(dict.fromkeys(relations.conditions))
        return mod.with_attrs(attrs)

    def _identifier(self, prefix: str, name: str) -> str:
        """These names reach CUDA source. The prefix keeps them clear of its keywords and macros."""
        identifier = (prefix + "_".join(re.findall("[A-Za-z0-9]+", name)))[:_LONGEST_NAME].rstrip("_")
        while identifier in self._taken:
            identifier += "0"
        self._taken.add(identifier)
        return identifier


def default_output_names(count: int) -> list[str]:
    return ["output"] if count == 1 else [f"output_{index}" for index in range(count)]


def _linear_text(dim: Dim) -> str:
    """Equal sums have equal texts."""
    terms = linear_terms(dim)
    assert terms is not None
    return str(linear_size(terms))


def cause(error: BaseException) -> str:
    """The first line of another library's error, cut short."""
    text = "".join(filter(str.isprintable, first_line(error)))
    return text if len(text) <= _LONGEST_CAUSE else text[:_LONGEST_CAUSE] + "..."


@contextlib.contextmanager
def refusing(what: str, errors: tuple[type[Exception], ...] = CONVERSION_ERRORS) -> Iterator[None]:
    """Another library's error becomes a refusal that says `what`, and then the cause."""
    try:
        yield
    except Refused:
        raise
    except errors as error:
        raise Refused(f"{what}: {cause(error)}") from error


def unsupported(nodes: dict[str, list[str]]) -> Refused:
    """The refusal of a model with operators that nothing converts, given the names of each one's nodes."""
    listed = (
        f"{op!r} (node {names[0]!r}{f' and {len(names) - 1} more' if len(names) > 1 else ''})"
        for op, names in nodes.items()
    )
    return Refused(f"cannot import the operator {', '.join(listed)}. Export the model without it.")
