"""The form that an importer gives a loop: one call of a subgraph that computes one step.

That function's first parameters are the loop's state, and it returns their next values. The first is a
shape, which begins with the step's number and the number at which to end. The others are tensors. A call stands for
the function applied to its own result until the two numbers meet, so passes see each step's work once.
`codegen/loops.py` writes the repetition out, once memory is planned.
"""

from collections.abc import Sequence

import tvm
from tvm import relax

from tcsched._base.sizes import NOMINAL_AXIS
from tcsched._compiler.graph.exprs import dims_of, dtype_of, memory_source, op_name, simplified, size_of
from tcsched._compiler.graph.subgraphs import bindings_in
from tcsched._tvm.aliases import Dim, Expr
from tcsched._tvm.operators import define_operator

LOOP = "tcsched.loop"  # an attribute of such a function: how many parameters are state
STOPS_EARLY = "tcsched.stops_early"  # an attribute too: a step may move the end forward
APPEND_ROW, NEXT_STATE, ZERO_IF_FAILED = "append_row", "next_state", "zero_if_failed"
_ROW_ALIGNMENT = 64  # bytes. TVM's functions assume it of a tensor, and a kernel is given a row as one.


def is_loop(function: Expr) -> bool:
    return isinstance(function, relax.Function) and LOOP in function.attrs


def loops_of(mod: tvm.IRModule) -> dict[Expr, relax.Function]:
    return {name: each for name, each in mod.functions_items() if is_loop(each)}


def state_places(loop: relax.Function) -> slice:
    """Among its parameters. The kernels' flags come before them, once it has those."""
    first = next(at for at, param in enumerate(loop.params) if isinstance(param.ty, relax.ShapeType))
    return slice(first, first + int(loop.attrs[LOOP]))


def step_of(loop: relax.Function) -> Dim:
    return loop.params[state_places(loop).start].ty.values[0]


def most_steps(loop: relax.Function, call: Expr) -> Dim:
    return simplified(call.args[state_places(loop).start].ty.values[1])


def typical_steps(loop: relax.Function, call: Expr) -> Dim:
    """Where only a run can tell, as many as an axis has whose size depends on data."""
    most = most_steps(loop, call)
    if STOPS_EARLY not in loop.attrs:
        return most
    return min(most, NOMINAL_AXIS) if isinstance(most, int) else tvm.te.min(most, NOMINAL_AXIS)


def row_pitch(shape: Sequence[Dim], dtype: str) -> Dim:
    """The elements from one row of a stack to the next."""
    multiple = _ROW_ALIGNMENT // tvm.DataType(dtype).itemsize
    return simplified((size_of(shape) + multiple - 1) // multiple * multiple)


def append_row(stack: Expr, row: Expr, step: Dim, room: Dim) -> Expr:
    """`stack`, a matrix of `step` rows, and then the elements of `row` with undefined padding.

    Nothing is copied: the kernel that computes the row stores it in the stack's memory, which has `room` rows or more.
    """
    kind = relax.TensorType([step + 1, row_pitch(dims_of(row), dtype_of(row))], dtype_of(row))
    return relax.Call(tvm.ir.Op.get(f"relax.{APPEND_ROW}"), [stack, row, relax.prim_value(room)], ty_args=[kind])


def next_state(*values: Expr) -> Expr:
    """A tuple of them, with no type. From one, TVM would take the loop's results for those of its first step."""
    return relax.Call(tvm.ir.Op.get(f"relax.{NEXT_STATE}"), values, ty_args=[relax.AnyType()])


def zero_if_failed(condition: Expr) -> Expr:
    """A tensor of one element, or 0 once a check has failed. The data that would end the loop may then never come."""
    return relax.Call(tvm.ir.Op.get(f"relax.{ZERO_IF_FAILED}"), [condition], ty_args=[condition.ty])


class NewState:
    """What a loop's step returns, and where that lies."""

    def __init__(self, loop: relax.Function) -> None:
        self.bound = {binding.var: binding.value for binding in bindings_in(loop.body)}
        self.variable = self.source(loop.body.body)
        self.values: list[Expr] = list(self.bound[self.variable].args)

    def source(self, expr: Expr) -> Expr:
        return memory_source(expr, self.bound)

    def append(self, value: Expr) -> Expr | None:
        """The `append_row` that gives one of the values, if that is a stack."""
        call = self.bound.get(self.source(value))
        return call if op_name(call) == APPEND_ROW else None

    def is_from_a_kernel(self, expr: Expr) -> bool:
        value = self.bound.get(self.source(expr))
        if isinstance(value, relax.TupleGetItem):
            return self.is_from_a_kernel(value.tuple_value)
        return op_name(value) in ("call_dps_packed", "call_tir")

    @property
    def appends(self) -> list[Expr]:
        return [call for call in map(self.append, self.values) if call is not None]

    @property
    def carried(self) -> list[Expr]:
        """The sources of the tensors that the step makes for the next one, but for those that are rows too."""
        rows = {self.source(call.args[1]) for call in self.appends}
        sources = dict.fromkeys(self.source(each) for each in self.values[1:] if self.append(each) is None)
        return [each for each in sources if each in self.bound and each not in rows]


define_operator(APPEND_ROW)
define_operator(NEXT_STATE)
define_operator(ZERO_IF_FAILED)
