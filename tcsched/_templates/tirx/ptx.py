"""Inline PTX, and the instructions that every template needs."""

import hashlib
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import tvm
from tvm import tirx
from tvm.backend.cuda.op import cuda_func_call

from tcsched._templates.tirx.builder import KernelBuilder, intrinsic, total, typed, unsigned
from tcsched._tvm.aliases import PrimExpr
from tcsched._workloads.dtypes import itemsize

_C_TYPE_AND_CONSTRAINT = {
    "bool": ("int", "r"),
    "uint16": ("unsigned short", "h"),
    "int32": ("int", "r"),
    "uint32": ("unsigned", "r"),
    "float32": ("float", "f"),
    "int64": ("long long", "l"),
    "uint64": ("unsigned long long", "l"),
}


@dataclass(frozen=True)
class Written:
    """Registers that an instruction sets; with `also_read`, it updates them."""

    registers: PrimExpr
    also_read: bool = False


def instruction(kernel: KernelBuilder, text: str, *, pure: bool = False, **operands: Any) -> None:
    """Emit `text`, with each `{name}` standing for an operand.

    A list becomes a vector operand, a boolean expression a predicate, and an int an immediate. Unless it is `pure`,
    the compiler neither moves nor drops the instruction.
    """
    values: list[PrimExpr] = []
    parameters: list[str] = []
    constraints: dict[bool, list[str]] = {True: [], False: []}
    predicates: list[str] = []

    def operand_text(value: PrimExpr, mode: str) -> str:
        if type(value) is int:
            return str(value)
        value, slot = tvm.runtime.convert(value), len(values)
        value = tirx.const(value, "bool") if isinstance(value, bool) else value
        c_type, constraint = _C_TYPE_AND_CONSTRAINT[str(value.ty.dtype)]
        values.append(value)
        parameters.append(f"{c_type}{'&' if mode else ''} v{slot}")
        constraints[bool(mode)].append(f'"{mode}{constraint}"(v{slot})')
        if str(value.ty.dtype) != "bool":
            return f"%{slot}"
        predicates.append(f".reg .pred p{slot}; setp.ne.b32 p{slot}, %{slot}, 0; ")
        return f"p{slot}"

    names = {}
    # Inline assembly numbers its outputs first.
    for name, operand in sorted(operands.items(), key=lambda item: not isinstance(item[1], Written)):
        mode = ("+" if operand.also_read else "=") if isinstance(operand, Written) else ""
        value = operand.registers if mode else operand
        is_vector = isinstance(value, Sequence)
        names[name] = (
            "{" + ", ".join(operand_text(v, mode) for v in value) + "}" if is_vector else operand_text(value, mode)
        )
    code = "".join(predicates) + text.format(**names)
    code = f"{{ {code} }}" if ".reg" in code else code
    statement = f'"{code}" : {", ".join(constraints[True])} : {", ".join(constraints[False])}'
    statement = f"asm({statement})" if pure else f'asm volatile({statement} : "memory")'
    mnemonic = re.findall(r"[a-z_]+(?:\.[a-z_]+)?", re.sub(r"\{\w+\}", "", text.rstrip(";").split(";")[-1])) or ["pin"]
    function = f"{mnemonic[0].replace('.', '_')}_{hashlib.sha256(statement.encode()).hexdigest()[:6]}"
    source = f"__device__ __forceinline__ void {function}({', '.join(parameters)}) {{\n  {statement};\n}}\n"
    kernel.emit(tirx.Evaluate(cuda_func_call(function, *values, source_code=source)))


def block_barrier(kernel: KernelBuilder) -> None:
    instruction(kernel, "bar.sync 0;")


def special_register(kernel: KernelBuilder, name: str) -> PrimExpr:
    (value,) = kernel.registers(name.replace(".", "_"), 1, "int32")
    instruction(kernel, f"mov.u32 {{value}}, %%{name};", value=Written(value), pure=True)
    return value


def shuffle(kernel: KernelBuilder, value: PrimExpr, lane: PrimExpr) -> PrimExpr:
    """The 32-bit value that this lane of the warp has."""
    (received,) = kernel.registers("received", 1, str(value.ty.dtype))
    text = "shfl.sync.idx.b32 {received}, {value}, {lane}, 31, 0xffffffff;"
    instruction(kernel, text, received=Written(received), value=value, lane=lane)
    return received


def _memory_type(nbytes: int) -> str:
    return {1: "u8", 2: "u16", 4: "b32", 8: "v2.b32", 16: "v4.b32"}[nbytes]


def _data(words: Sequence[PrimExpr]) -> PrimExpr:
    return words if len(words) > 1 else words[0]


def load_global(kernel: KernelBuilder, address: PrimExpr, nbytes: int, inside: PrimExpr) -> list[PrimExpr]:
    """The words at `address` of a tensor that the kernel does not write; zeros unless `inside`."""
    return _load(kernel, "global.nc", address, nbytes, inside)


def load_shared(kernel: KernelBuilder, address: PrimExpr, nbytes: int, inside: PrimExpr = True) -> list[PrimExpr]:
    return _load(kernel, "shared", address, nbytes, inside)


def _load(kernel: KernelBuilder, space: str, address: PrimExpr, nbytes: int, inside: PrimExpr) -> list[PrimExpr]:
    words = kernel.registers("loaded", max(1, nbytes // 4), "uint32")
    text = f"ld.{space}.{_memory_type(nbytes)} {{data}}, [{{address}}];"
    if inside is True:
        instruction(kernel, text, data=Written(_data(words)), address=address)
        return words
    for word in words:
        kernel.assign(word, 0)
    if inside is not False:
        data = Written(_data(words), also_read=True)
        instruction(kernel, "@{inside} " + text, data=data, address=address, inside=inside)
    return words


def prefetch(kernel: KernelBuilder, address: PrimExpr, inside: PrimExpr) -> None:
    """Have L2 fetch this global address. No register waits for it."""
    if inside is True:
        instruction(kernel, "prefetch.global.L2 [{address}];", address=address)
    elif inside is not False:
        instruction(kernel, "@{inside} prefetch.global.L2 [{address}];", address=address, inside=inside)


def store(
    kernel: KernelBuilder,
    space: str,
    address: PrimExpr,
    words: Sequence[PrimExpr],
    nbytes: int,
    inside: PrimExpr = True,
) -> None:
    text = f"st.{space}.{_memory_type(nbytes)} [{{address}}], {{data}};"
    if inside is True:
        instruction(kernel, text, address=address, data=_data(words))
    elif inside is not False:
        instruction(kernel, "@{inside} " + text, address=address, data=_data(words), inside=inside)


def join_words(pieces: Sequence[PrimExpr], piece_bytes: int) -> list[PrimExpr]:
    """Little-endian words from zero-extended pieces. A last word may be partly filled."""
    each = max(1, 4 // piece_bytes)
    return [
        total([piece << typed(8 * piece_bytes * i, "uint32") for i, piece in enumerate(pieces[start : start + each])])
        for start in range(0, len(pieces), each)
    ]


def pack(kernel: KernelBuilder, values: Sequence[PrimExpr], dtype: str) -> list[PrimExpr]:
    """The words that hold these values. For int8 they may be int32, and are then saturated."""
    if dtype == "int8" and str(values[0].ty.dtype) == "int32":
        return [_saturated_bytes(kernel, values[start : start + 4]) for start in range(0, len(values), 4)]
    if dtype == "float16":
        bits = [intrinsic("uint16", "__half_as_ushort", value) for value in values]
        if len(bits) == 1:
            return [bits[0].astype("uint32")]
        words = kernel.registers("packed", len(bits) // 2, "uint32")
        for index, word in enumerate(words):
            # Written as a move, so that ptxas converts both halves in one instruction.
            instruction(kernel, "mov.b32 {to}, {pair};", to=Written(word), pair=bits[2 * index :][:2], pure=True)
        return words
    if dtype == "float32":
        return [intrinsic("uint32", "__float_as_uint", value) for value in values]
    ones = unsigned(2 ** (8 * itemsize(dtype)) - 1)
    return join_words([unsigned(value) & ones for value in values], itemsize(dtype))


def _saturated_bytes(kernel: KernelBuilder, values: Sequence[PrimExpr]) -> PrimExpr:
    """cvt.pack shifts a word up by two bytes and puts two values below, so the upper pair goes first."""
    word: PrimExpr = 0
    for start in reversed(range(0, len(values), 2)):
        low, high, *_ = *values[start : start + 2], 0
        (packed,) = kernel.registers("packed", 1, "uint32")
        text = "cvt.pack.sat.s8.s32.b32 {to}, {high}, {low}, {word};"
        instruction(kernel, text, to=Written(packed), high=high, low=low, word=word, pure=True)
        word = packed
    return word


def unpack(words: Sequence[PrimExpr], dtype: str, count: int) -> list[PrimExpr]:
    each = 4 // itemsize(dtype)
    fields = [words[i // each] >> typed(8 * itemsize(dtype) * (i % each), "uint32") for i in range(count)]
    if dtype == "float16":
        return [intrinsic(dtype, "__ushort_as_half", field.astype("uint16")) for field in fields]
    if dtype == "float32":
        return [intrinsic(dtype, "__uint_as_float", field) for field in fields]
    return [field.astype(dtype) for field in fields]
