"""The TVM host: a function that checks a program's arguments and makes its launches."""

import itertools
import math
from collections.abc import Mapping, Sequence

import tvm
from tvm import tirx

from tcsched._base.sizes import Size
from tcsched._compiler.graph.exprs import dtype_of, shape_of
from tcsched._cuda.gpus import Gpu
from tcsched._runtime.launcher import TENSOR_MAP_L2_PROMOTION, TENSOR_MAP_SWIZZLES
from tcsched._runtime.program import FLAGS, SM_COUNT, WORKSPACE, Argument, Launch, Pointer, Program, Scalar, TensorMap
from tcsched._tvm.aliases import Buffer, Expr, PrimExpr, PrimFunc, Stmt
from tcsched._tvm.sizes import as_tir, truth
from tcsched._tvm.statements import clear_bits, data_of, require, sm_count


def launch_parameters(launch: Launch) -> dict[str, Size | None]:
    """What follows a kernel's arguments in a call, by TVM's tags, of which one has no value.

    TVM opts in to large shared memory by itself, and wants its tag last.
    """
    return {
        **{f"blockIdx.{axis}": size for axis, size in zip("xyz", launch.grid, strict=True)},
        **{f"threadIdx.{axis}": size for axis, size in zip("xyz", launch.block, strict=True)},
        **({"clusterCtaIdx.x": launch.cluster} if launch.cluster > 1 else {}),
        **({"tirx.use_programtic_dependent_launch": None} if launch.programmatic else {}),  # so spelt
        "tirx.use_dyn_shared_memory": launch.shared_bytes,
    }


def parameter_type(arg: Argument) -> str | tvm.ir.PointerType:
    if isinstance(arg, Scalar):
        return arg.dtype
    return tvm.ir.PointerType(tirx.TensorMapType() if isinstance(arg, TensorMap) else tvm.ir.PrimType("uint8"))


class HostFunction:
    """`name(*inputs, *extents, *outputs)`, with tensors typed like the given ones. A workspace is the last output.

    `extents` gives what an error calls each one. A program that sets flags is called as
    `name(flags, *inputs, *extents, first_flag, *outputs)`, since the layers that share it have flags of their own.
    """

    def __init__(
        self, gpu: Gpu, inputs: Mapping[str, Expr], extents: Mapping[str, str], outputs: Mapping[str, Expr]
    ) -> None:
        self._gpu, self._shown_extents = gpu, extents
        self._inputs = {name: _buffer_like(name, tensor) for name, tensor in inputs.items()}
        self._outputs = {name: _buffer_like(name, tensor) for name, tensor in outputs.items()}
        self._extents = {name: tirx.Var(name, "int64") for name in extents}
        self._flags, self._first_flag = tirx.Var(FLAGS, "handle"), tirx.Var("first_flag", "int64")
        self._addresses = {name: buffer.data for name, buffer in (self._inputs | self._outputs).items()}
        self._addresses[FLAGS] = tirx.handle_add_byte_offset(data_of(self._flags), self._first_flag)
        self._statements: list[Stmt] = []  # of the program that is being written

    def launching(self, name: str, programs: Sequence[Program], conditions: Sequence[Size] = ()) -> PrimFunc:
        """Each program but the last has a condition on the extents, and the first whose condition holds is used."""
        body = self._program(programs[-1])
        for program, condition in reversed(list(zip(programs[:-1], conditions, strict=True))):
            body = tirx.IfThenElse(self._size(condition), self._program(program), body)
        # Empty results need no launch, and the driver refuses a tensor map of no elements.
        elements = [math.prod(each.shape) for key, each in self._outputs.items() if key != WORKSPACE]
        body = tirx.IfThenElse(tirx.convert(sum(elements) > 0), body, None)
        params = [*self._inputs.values(), *self._extents.values()]
        if programs[0].sets_flags:
            params = [self._flags, *params, self._first_flag]
        return tirx.PrimFunc([*params, *self._outputs.values()], body).with_attr("global_symbol", name)

    def _program(self, program: Program) -> Stmt:
        parts = []
        for condition, group in itertools.groupby(program.launches, lambda launch: launch.condition):
            self._statements, launches = [], list(group)
            for launch in launches:
                self._check(launch)
            for launch in launches:
                self._launch(launch)
            part = _sequence(self._statements)
            parts.append(part if condition == 1 else tirx.IfThenElse(truth(self._size(condition)), part, None))
        return _sequence(parts)

    def _check(self, launch: Launch) -> None:
        for size, greatest in launch.limits:
            shown = self._shown_extents.get(str(size), f"the size {size} of the kernel {launch.name}")
            self._emit(require(self._size(size) <= greatest, f"{shown} is above its bound, {greatest:,}."))
        # TVM checks a tensor's strides but not its address, and a view may start anywhere.
        for arg in (arg for arg in launch.args if not isinstance(arg, Scalar) and arg.tensor in self._inputs):
            buffer, alignment = self._inputs[arg.tensor], arg.alignment
            if alignment > tvm.DataType(str(buffer.ty.dtype)).itemsize:
                remainder = tirx.reinterpret("uint64", buffer.data) % tirx.IntImm("uint64", alignment)
                rule = f"the tensor {arg.tensor} of the kernel {launch.name} must start on a {alignment}-byte boundary."
                self._emit(require(remainder == tirx.IntImm("uint64", 0), f"{rule} Pass a copy of the view."))

    def _launch(self, launch: Launch) -> None:
        args, values = list(map(self._argument, launch.args)), dict(self._extents)
        if launch.is_persistent:
            asking, sms = sm_count(next(iter(self._outputs.values())))
            self._emit(asking)
            values[SM_COUNT] = sms.astype("int64")
        parameters = [as_tir(size, values) for size in launch_parameters(launch).values() if size is not None]
        call = tirx.Evaluate(tirx.call_packed(launch.name, *args, *parameters))
        self._emit(tirx.IfThenElse(as_tir(launch.grid[0], values) > 0, call, None))  # the driver refuses an empty grid

    def _argument(self, arg: Argument) -> PrimExpr:
        if isinstance(arg, Scalar):
            return self._size(arg.value)
        return self._addresses[arg.tensor] if isinstance(arg, Pointer) else self._tensor_map(arg)

    def _tensor_map(self, spec: TensorMap) -> PrimExpr:
        var, rank = tirx.Var("tensor_map", parameter_type(spec)), len(spec.dims)
        encode = tirx.tensormap_encode_tiled(
            var,
            tirx.handle_add_byte_offset(self._addresses[spec.tensor], tirx.IntImm("int64", spec.offset_bytes)),
            *map(self._size, (*spec.dims, *spec.stride_bytes, *spec.box, *(1,) * rank)),
            descriptor_dtype=spec.dtype,
            rank=rank,
            swizzle=TENSOR_MAP_SWIZZLES[spec.swizzle_bytes],
            l2_promotion=TENSOR_MAP_L2_PROMOTION,
        )
        self._emit(tirx.Bind(var, tirx.tvm_stack_alloca("tensormap", 1)), tirx.Evaluate(encode))
        if bits := spec.bits_to_clear(self._gpu):
            self._emit(*clear_bits(var, 1, self._size(bits)))
        return var

    def _size(self, size: Size) -> PrimExpr:
        return as_tir(size, self._extents)

    def _emit(self, *statements: Stmt) -> None:
        self._statements += statements


def _sequence(statements: list[Stmt]) -> Stmt:
    first, *others = statements or [tirx.Evaluate(0)]
    return tirx.SeqStmt(statements) if others else first


def _buffer_like(name: str, tensor: Expr) -> Buffer:
    dims = enumerate(shape_of(tensor) or ())
    shape = [
        tirx.IntImm("int64", dim) if isinstance(dim, int) else tirx.Var(f"{name}_{at}", "int64") for at, dim in dims
    ]
    # LLVM would take a declared alignment for granted, and drop the check of it.
    return tirx.decl_buffer(shape, dtype_of(tensor), name, data_alignment=1, layout=None)
