"""Writes one TIRx device function, a statement at a time.

Python loops unroll; `loop` and `when` make loops and branches in the kernel. Wherever an index is wanted, a Python int
does as well, so what is known at compile time folds away. Plain nodes are used because TVMScript's parser costs
more than NVRTC does.
"""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import tvm
from tvm import tirx
from tvm.backend.cuda.op import cuda_func_call
from tvm.script import tirx as T

from tcsched._base.sizes import Size, bind, symbol
from tcsched._kernels.toolchain.dependent_launch import WAIT, WAIT_SOURCE
from tcsched._runtime.program import Argument, Launch, Pointer, Scalar, TensorMap
from tcsched._tvm.aliases import PrimExpr, PrimFunc, Stmt, Var
from tcsched._tvm.codegen import kernel_attributes

_MIN_BLOCKS = "tirx.launch_bounds_min_blocks_per_sm"


def all_of(*conditions: PrimExpr) -> PrimExpr:
    """Their conjunction, which is a Python bool if that is known at compile time."""
    if any(condition is False for condition in conditions):
        return False
    unknown = [condition for condition in conditions if condition is not True]
    return functools.reduce(tirx.And, map(tvm.runtime.convert, unknown)) if unknown else True


def cast(value: PrimExpr, dtype: str) -> PrimExpr:
    return value if isinstance(value, int) else value.astype(dtype)


def typed(value: PrimExpr, dtype: str) -> PrimExpr:
    """An expression of `dtype`, even from a Python number."""
    return tirx.const(value, dtype) if isinstance(value, int | float) else value.astype(dtype)


def unsigned(value: PrimExpr) -> PrimExpr:
    """The same bits as a uint32. TVM's own cast fails as soon as it can prove that the value may be negative."""
    return tirx.const(value, "uint32") if isinstance(value, int) else intrinsic("uint32", "uint32_t", value)


def divide(value: PrimExpr, divisor: PrimExpr) -> tuple[PrimExpr, PrimExpr]:
    """Quotient and remainder of numbers that are never negative, which spares the code for the signs."""
    if isinstance(divisor, int) and (divisor == 1 or isinstance(value, int)):
        return (value, 0) if divisor == 1 else divmod(value, divisor)
    value, divisor = unsigned(value), unsigned(divisor)
    return tirx.truncdiv(value, divisor).astype("int32"), tirx.truncmod(value, divisor).astype("int32")


def minimum(a: PrimExpr, b: PrimExpr) -> PrimExpr:
    return min(a, b) if isinstance(a, int) and isinstance(b, int) else tirx.min(a, b)


def select(condition: PrimExpr, if_true: PrimExpr, if_false: PrimExpr, dtype: str = "int32") -> PrimExpr:
    if isinstance(condition, bool):
        return if_true if condition else if_false
    return tirx.Select(tvm.runtime.convert(condition), typed(if_true, dtype), typed(if_false, dtype))


def total(terms: Sequence[PrimExpr]) -> PrimExpr:
    """A sum with the constants last, where ptxas folds them into an address."""
    constant = sum(term for term in terms if isinstance(term, int))
    variable = [term for term in terms if not isinstance(term, int)]
    if not variable:
        return constant
    result = functools.reduce(operator.add, variable)
    return result + tirx.const(constant, str(result.ty.dtype)) if constant else result


def intrinsic(dtype: str, name: str, *args: PrimExpr) -> PrimExpr:
    return tirx.call_pure_extern(dtype, name, *args)


def wait_statement() -> Stmt:
    return tirx.Evaluate(cuda_func_call(WAIT, source_code=WAIT_SOURCE))


class KernelBuilder:
    def __init__(self, name: str, threads: int, dynamic: Sequence[str] = (), *, for_turing: bool = False) -> None:
        """`for_turing` has the instructions that sm_75 lacks written as others."""
        self.name, self.threads, self.for_turing = name, threads, for_turing
        self.uncommitted_stores: list[Callable[[], None]] = []  # of what stands for cp.async there
        self._scopes: list[list[Stmt]] = [[]]
        self._params: dict[Argument, PrimExpr] = {}
        self._addresses: dict[str, PrimExpr] = {}
        self._prelude: list[Stmt] = []
        self.has_waited = False
        self.thread, self.block = tirx.Var("thread", "int32"), tirx.Var("block", "int32")
        self.extents: dict[str, Var] = {
            key: self._params.setdefault(Scalar(symbol(key)), tirx.Var(key, "int32")) for key in dynamic
        }
        self.wide_extents = {key: var.astype("int64") for key, var in self.extents.items()}

    def size(self, size: Size) -> PrimExpr:
        return bind(size, self.extents)

    def size_from_host(self, name: str, size: Size) -> PrimExpr:
        """As a parameter, for a size that ptxas would otherwise work out again on each trip of a loop."""
        return size if isinstance(size, int) else self._params.setdefault(Scalar(size), tirx.Var(name, "int32"))

    def address_of(self, tensor: str) -> PrimExpr:
        """The tensor's global address, as an int64. Byte offsets are 64-bit throughout, so no tensor is too large."""
        if tensor not in self._addresses:
            pointer = tirx.Var(tensor, tvm.ir.PointerType(tvm.ir.PrimType("uint8"), "global"))
            self._params[Pointer(tensor)] = pointer
            self._addresses[tensor] = tirx.Var(f"{tensor}_address", "int64")
            address = intrinsic("uint64", "__cvta_generic_to_global", pointer).astype("int64")
            self._prelude.append(tirx.Bind(self._addresses[tensor], address))
        return self._addresses[tensor]

    def tensor_map(self, description: TensorMap) -> PrimExpr:
        """The generic address of a tensor map, which is passed by value."""
        if description not in self._params:
            self._params[description] = tirx.Var(f"{description.tensor}_map", T.TensorMap().ty)
        return tirx.address_of(self._params[description])

    def shared_memory(self) -> PrimExpr:
        """The 32-bit address of the block's dynamic shared memory."""
        pool = tirx.decl_buffer((0,), "uint8", "shared_pool", scope="shared.dyn", layout=None)
        self.emit(tirx.AllocBuffer(pool))
        address = intrinsic("uint64", "__cvta_generic_to_shared", tirx.address_of(pool[0]))
        return self.let("shared", address.astype("int32"))

    def let(self, name: str, value: PrimExpr) -> PrimExpr:
        """Name a value as it is now."""
        if isinstance(value, int | tirx.Var):
            return value
        if isinstance(value, tirx.IntImm):
            return value.value
        value = tvm.runtime.convert(value)
        var = tirx.Var(name, value.ty)
        self.emit(tirx.Bind(var, value))
        return var

    def registers(self, name: str, count: int, dtype: str) -> list[PrimExpr]:
        """Variables, each of which can be read, given to `assign`, or be an instruction's result."""
        buffer = tirx.decl_buffer((count,), dtype, name, scope="local", layout=None)
        self.emit(tirx.AllocBuffer(buffer))
        return [buffer[index] for index in range(count)]

    def variable(self, name: str, value: PrimExpr, dtype: str = "int32") -> PrimExpr:
        (register,) = self.registers(name, 1, dtype)
        self.assign(register, value)
        return register

    def assign(self, register: PrimExpr, value: PrimExpr) -> None:
        self.emit(tirx.BufferStore(register.source, typed(value, str(register.ty.dtype)), list(register.indices)))

    def emit(self, statement: Stmt) -> None:
        self._scopes[-1].append(statement)

    def wait_for_earlier_launches(self) -> None:
        """Once, and ahead of any branch or loop that is being written, so that every thread waits on every path."""
        if not self.has_waited:
            self._scopes[0].append(wait_statement())
        self.has_waited = True

    @contextlib.contextmanager
    def when(self, condition: PrimExpr) -> Iterator[None]:
        self._scopes.append([])
        yield
        body = _sequence(self._scopes.pop())
        self.emit(tirx.IfThenElse(tvm.runtime.convert(condition), body, None))

    @contextlib.contextmanager
    def otherwise(self) -> Iterator[None]:
        """The other arm of the `when` just before."""
        branch = self._scopes[-1].pop()
        self._scopes.append([])
        yield
        body = _sequence(self._scopes.pop())
        self.emit(tirx.IfThenElse(branch.condition, branch.then_case, body))

    @contextlib.contextmanager
    def loop(self, name: str, trips: PrimExpr) -> Iterator[PrimExpr]:
        """A loop that the compiler is told not to unroll."""
        index = tirx.Var(name, "int32")
        self._scopes.append([])
        yield index
        body = _sequence(self._scopes.pop())
        self.emit(tirx.For(index, 0, trips, tirx.ForKind.SERIAL, body, annotations={"disable_unroll": True}))

    def finish(self, tiling: Sequence[tuple[Size, int]], shared_bytes: int) -> tuple[PrimFunc, Launch]:
        """The function and how to launch it. The grid has one block for each tile of `tiling`'s (size, tile) pairs."""
        body = _sequence([*self._prelude, *self._scopes[0]])
        for var, tag, extent in ((self.thread, "threadIdx.x", self.threads), (self.block, "blockIdx.x", 2**31 - 1)):
            axis = tirx.IterVar((0, extent), var, tirx.IterVar.ThreadIndex, tag)
            body = tirx.AttrStmt(axis, "thread_extent", extent, body)
        attributes = {
            **kernel_attributes(self.name, ["blockIdx.x", "threadIdx.x"]),
            # Lets ptxas take all the registers that one block may have, rather than spill to fit a second.
            _MIN_BLOCKS: 1,
        }
        function = tirx.PrimFunc(list(self._params.values()), body).with_attr(attributes)
        return function, Launch.over_tiles(self.name, tiling, (self.threads, 1, 1), shared_bytes, (*self._params,))

    def finish_persistent(
        self, tiling: Sequence[tuple[Size, int]], shared_bytes: int, cluster: int = 1, blocks_per_sm: int = 1
    ) -> tuple[PrimFunc, Launch]:
        """As `finish`, for a kernel whose blocks stride over the tiles by the grid's size."""
        function, launch = self.finish(tiling, shared_bytes)
        function = function.with_attr(_MIN_BLOCKS, blocks_per_sm)
        return function, replace(launch, cluster=cluster).persistent(blocks_per_sm)


def _sequence(statements: list[Stmt]) -> Stmt:
    return tirx.SeqStmt(statements) if len(statements) > 1 else statements[0] if statements else tirx.Evaluate(0)
