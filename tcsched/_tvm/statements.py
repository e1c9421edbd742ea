"""TIR statements for host code whose Python constructors are missing or misleading."""

from collections.abc import Sequence

import tvm
from tvm import tirx

from tcsched._tvm.aliases import Buffer, PrimExpr, Stmt

_UNION_VALUE = 15  # TVM's kTVMFFIAnyUnionValue, which has no name in Python
_TYPE_INDEX, _PADDING = 13, 14  # the other fields of a TVMFFIAny
_DATA, _SHAPE, _DEVICE_ID, _DEVICE_TYPE, _ELEMENT = 1, 2, 9, 10, 17  # a DLTensor's fields, and an element of its shape
_INTEGER, _DEVICE = 1, 6  # the type indices kTVMFFIInt and kTVMFFIDevice
_CPU, _CUDA, _SM_COUNT = 1, 2, 7  # DLPack's kDLCPU and kDLCUDA, and TVM's device attribute kMultiProcessorCount


def require(condition: PrimExpr, message: str, error: type[Exception] = ValueError) -> Stmt:
    """Raises the error at run time unless `condition` holds."""
    # The native constructor takes the condition first, whatever the Python class's parameter names say.
    return tirx.AssertStmt(
        tvm.runtime.convert(condition), tvm.ir.StringImm(error.__name__), [tvm.ir.StringImm(message)]
    )


def clear_bits(pointer: PrimExpr, word: int, bits: PrimExpr) -> list[Stmt]:
    """Clears bits of one 64-bit word of an opaque object, such as a tensor map."""
    words = tirx.decl_buffer((word + 1,), "int64", "words", data_alignment=8, layout=None)
    cleared = words[word] & ~bits
    return [
        tirx.DeclBuffer(words, data=tirx.reinterpret(words.data.ty, pointer)),
        tirx.BufferStore(words, cleared, [word]),
    ]


def sm_count(buffer: Buffer) -> tuple[Stmt, PrimExpr]:
    """A statement to run first, and then the number of SMs of the GPU that the function's tensors are on.

    The function's device id has no name, but TVM writes it into each DLTensor that a call's arguments make.
    """
    no_strides = tirx.IntImm("int32", 0)
    tensor = tirx.tvm_stack_make_array(
        buffer.data, tirx.tvm_stack_make_shape(1), no_strides, 1, tirx.const(0, "int8"), 0
    )
    device_id = tirx.op.tvm_struct_get(tensor, 0, _DEVICE_ID, "int32")
    sms = tirx.Var("sms", "int32")
    return tirx.Bind(sms, tirx.call_packed("runtime.GetDeviceAttr", _CUDA, device_id, _SM_COUNT)), sms


def wait_for_stream(tensor: PrimExpr) -> list[Stmt]:
    """For the current stream of the GPU that a tensor is on, which is passed as a handle.

    TIR has no type for a device, so the call's arguments are packed here.
    """
    stream, stack = tirx.Var("stream", "int64"), tirx.op.tvm_stack_alloca("tvm_ffi_any", 3)
    asking = tvm.ir.Call("tirx.tvm_call_packed", [tvm.ir.StringImm("runtime.get_cuda_stream")], ret_ty="int64")
    arguments = tirx.Var("arguments", stack.ty)
    device = tirx.op.tvm_struct_get(tensor, 0, _DEVICE_ID, "int32").astype("int64") * 2**32 + _CUDA
    fields = [
        tirx.Evaluate(tirx.op.tvm_struct_set(arguments, index, field, value))
        for index, (kind, content) in enumerate(((_DEVICE, device), (_INTEGER, stream), (0, tirx.IntImm("int64", 0))))
        for field, value in ((_TYPE_INDEX, kind), (_PADDING, 0), (_UNION_VALUE, content))
    ]
    waiting = tirx.call_packed_lowered("runtime.Device_StreamSync", arguments, 0, 2)
    return [tirx.Bind(stream, asking), tirx.Bind(arguments, stack), *fields, tirx.Evaluate(waiting)]


def stack_bytes(count: int) -> tuple[list[Stmt], Buffer]:
    """Statements to run first, and then a buffer of so many bytes on the host's stack."""
    words = tirx.op.tvm_stack_alloca("shape", -(-count // 8))
    start = tirx.Var("words", words.ty)
    buffer = tirx.decl_buffer((count,), "uint8", "bytes", data_alignment=1, layout=None)
    return [tirx.Bind(start, words), tirx.DeclBuffer(buffer, data=tirx.reinterpret(buffer.data.ty, start))], buffer


def data_of(tensor: PrimExpr) -> PrimExpr:
    """Of a tensor that is passed as a handle, so that TVM checks nothing of it, not even its device."""
    return tirx.op.tvm_struct_get(tensor, 0, _DATA, "handle")


def is_on_host(tensor: PrimExpr) -> PrimExpr:
    """As `data_of`. It is false of None."""
    is_cpu = tirx.op.tvm_struct_get(tensor, 0, _DEVICE_TYPE, "int32") == _CPU
    return tirx.if_then_else(tirx.op.isnullptr(tensor), tirx.const(False), is_cpu)


def extent_of(tensor: PrimExpr, axis: int) -> PrimExpr:
    """As `data_of`."""
    shape = tirx.op.tvm_struct_get(tensor, 0, _SHAPE, tvm.ir.PointerType(tvm.ir.PrimType("int64"), "global"))
    return tirx.op.tvm_struct_get(shape, axis, _ELEMENT, "int64")


def addresses_of(buffers: Sequence[Buffer]) -> tuple[list[Stmt], list[PrimExpr]]:
    """Statements to run first, and then each buffer's address as an int64.

    TVM's default passes cannot cast a pointer to an integer, so each goes through a union on the stack.
    """
    stack = tirx.op.tvm_stack_alloca("tvm_ffi_any", len(buffers))
    unions = tirx.Var("addresses", stack.ty)
    stores = [
        tirx.Evaluate(tirx.op.tvm_struct_set(unions, index, _UNION_VALUE, buffer.data))
        for index, buffer in enumerate(buffers)
    ]
    addresses = [tirx.op.tvm_struct_get(unions, index, _UNION_VALUE, "int64") for index in range(len(buffers))]
    return [tirx.Bind(unions, stack), *stores], addresses
