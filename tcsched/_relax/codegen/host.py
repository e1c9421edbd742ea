"""The host function that launches a product's kernels, and the stubs that tell TVM what their parameters are."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import tvm
from tvm import tirx
from tvm.tirx.build import codegen_build

from tcsched._graph.exprs import Expr, dtype_of, shape_of
from tcsched._relax.partition.dynamic import switch_points
from tcsched._runtime.arguments import ALIGNMENT
from tcsched._runtime.kernel import WORKSPACE, Argument, Extent, Kernel, Launch, Pointer, TensorMap
from tcsched._runtime.launcher import TENSOR_MAP_L2_PROMOTION, TENSOR_MAP_SWIZZLES
from tcsched._workloads.records import MAX_EXTENT

# The order in which a launch's sizes follow its arguments. TVM opts in to more than 48 KiB of shared memory by itself.
_LAUNCH_SIZES = (
    *(f"{index}.{axis}" for index in ("blockIdx", "threadIdx") for axis in "xyz"),
    "tirx.use_dyn_shared_memory",
)


def workspace_bytes(kernels: Sequence[Kernel]) -> int:
    return max(kernel.workspace_bytes for kernel in kernels)


def host_function(name: str, kernels: Sequence[Kernel], tensors: Sequence[Expr]) -> Any:
    """`name(*inputs, *extents, out[, workspace])`, with inputs and `out` typed like `tensors`.

    Several kernels are one workload's, for rising sizes of its run-time extents.
    """
    workload = kernels[0].workload
    names = [spec.name for spec in (*workload.inputs, workload.output)]
    buffers = {key: _buffer_like(key, tensor) for key, tensor in zip(names, tensors, strict=True)}
    if size := workspace_bytes(kernels):
        buffers[WORKSPACE] = tirx.decl_buffer((size,), "uint8", WORKSPACE, layout=None)
    extents = {key: tirx.Var(key, "int64") for key in workload.dynamic}

    body = _launches(kernels[-1], buffers, extents)
    size = math.prod(extents.values())
    limits = switch_points(tuple(kernel.workload for kernel in kernels))
    for kernel, limit in reversed(list(zip(kernels, limits, strict=False))):
        body = tirx.IfThenElse(size <= limit, _launches(kernel, buffers, extents), body)
    if sides := [extents[key] > 0 for key in extents if key != "k"]:
        body = tirx.IfThenElse(tirx.all(*sides), body, None)

    checks = [_is_aligned(key, buffers[key]) for key in names]
    checks += [
        _check(extent <= MAX_EXTENT, f"{workload.op}: the extent {key} is above {MAX_EXTENT:,}.")
        for key, extent in extents.items()
    ]
    inputs = len(workload.inputs)
    params = [*list(buffers.values())[:inputs], *extents.values(), *list(buffers.values())[inputs:]]
    return tirx.PrimFunc(params, tirx.SeqStmt([*checks, body])).with_attr("global_symbol", name)


def build_host_functions(functions: Mapping[str, Any], target: Any) -> Any:
    """They have no loops to lower, and TVM's whole pipeline cannot take the look at an address that they make."""
    passes = tirx.transform
    steps = [passes.BindTarget(target), passes.MakePackedAPI(), passes.LowerTVMBuiltin(), passes.LowerIntrin()]
    return codegen_build(tvm.transform.Sequential(steps)(tvm.IRModule(functions)), target.host)


def _buffer_like(name: str, tensor: Expr) -> Any:
    dims = enumerate(shape_of(tensor) or ())
    shape = [
        tirx.IntImm("int64", dim) if isinstance(dim, int) else tirx.Var(f"{name}{at}", "int64") for at, dim in dims
    ]
    return tirx.decl_buffer(shape, dtype_of(tensor), name, layout=None)


def _is_aligned(name: str, buffer: Any) -> Any:
    """TVM checks a tensor's strides but not its address, and a view may start anywhere."""
    address = tirx.reinterpret("uint64", buffer.data)
    message = (
        f"a tensor-core kernel's tensor {name} must start on a {ALIGNMENT}-byte boundary. Pass a copy of the view."
    )
    return _check(address % tirx.IntImm("uint64", ALIGNMENT) == tirx.IntImm("uint64", 0), message)


def _check(condition: Any, message: str) -> Any:
    # In the order that the native constructor takes them, which is not that of the Python class's parameter names.
    return tirx.AssertStmt(tvm.runtime.convert(condition), tvm.ir.StringImm("ValueError"), [tvm.ir.StringImm(message)])


def _launches(kernel: Kernel, buffers: Mapping[str, Any], extents: Mapping[str, Any]) -> Any:
    statements = []
    for launch in kernel.launches:
        args = []
        for arg in launch.args:
            if isinstance(arg, TensorMap):
                args.append(tirx.Var("tensor_map", tvm.ir.PointerType(tirx.TensorMapType())))
                statements += _encoded(args[-1], arg, buffers[arg.tensor].data)
            else:
                args.append(buffers[arg.tensor].data if isinstance(arg, Pointer) else extents[arg.key])
        sizes = (*launch.grid_at(extents), *launch.block, launch.shared_bytes)
        statements.append(tirx.Evaluate(tirx.call_packed(launch.name, *args, *sizes)))
    return statements[0] if len(statements) == 1 else tirx.SeqStmt(statements)


def _encoded(var: Any, tensor_map: TensorMap, data: Any) -> list[Any]:
    rank = len(tensor_map.dims)
    numbers = (*tensor_map.dims, *tensor_map.stride_bytes, *tensor_map.box, *(1,) * rank)
    encode = tirx.tensormap_encode_tiled(
        var,
        data,
        *(tirx.IntImm("int64", number) for number in numbers),
        descriptor_dtype=tensor_map.dtype,
        rank=rank,
        swizzle=TENSOR_MAP_SWIZZLES[tensor_map.swizzle_bytes],
        l2_promotion=TENSOR_MAP_L2_PROMOTION,
    )
    return [tirx.Bind(var, tirx.tvm_stack_alloca("tensormap", 1)), tirx.Evaluate(encode)]


def device_stub(launch: Launch) -> Any:
    """An empty device function with the launch's name and parameters."""
    params = [tirx.Var(f"arg{index}", _parameter_type(arg)) for index, arg in enumerate(launch.args)]
    return tirx.PrimFunc(params, tirx.Evaluate(0)).with_attr(
        {
            "global_symbol": launch.name,
            "calling_conv": tvm.ir.CallingConv.DEVICE_KERNEL_LAUNCH,
            "tirx.kernel_launch_params": list(_LAUNCH_SIZES),
        }
    )


def _parameter_type(arg: Argument) -> Any:
    if isinstance(arg, Extent):
        return "int32"
    return tvm.ir.PointerType(tirx.TensorMapType() if isinstance(arg, TensorMap) else tvm.ir.PrimType("uint8"))
