"""Inline assembly, from which the other modules here make their instructions."""

import hashlib
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import tvm
from tvm import tirx
from tvm.backend.cuda.op import cuda_func_call

from tcsched._kernels.templates.tirx.builder import KernelBuilder
from tcsched._kernels.toolchain.dependent_launch import IF_PROGRAMMATIC
from tcsched._tvm.aliases import PrimExpr

_C_TYPE_AND_CONSTRAINT = {
    "bool": ("int", "r"),
    "uint16": ("unsigned short", "h"),
    "int32": ("int", "r"),
    "uint32": ("unsigned", "r"),
    "float32": ("float", "f"),
    "int64": ("long long", "l"),
    "uint64": ("unsigned long long", "l"),
}
_GLOBAL_ACCESS = re.compile(r"(?<![\w.:])(?![\w.:]*prefetch)[\w.:]+\.global\b")


@dataclass(frozen=True)
class Written:
    """Registers that an instruction sets; with `also_read`, it updates them."""

    registers: PrimExpr
    also_read: bool = False


def instruction(kernel: KernelBuilder, text: str, *, pure: bool = False, **operands: Any) -> None:
    """Emit `text`, with each `{name}` standing for an operand.

    A list becomes a vector operand, a boolean expression a predicate, and an int an immediate. Unless it is `pure`,
    the compiler neither moves nor drops the instruction. An operand named `when` is its guard.

    The first instruction that touches global memory makes the kernel wait for earlier launches. Where launches
    overlap, `.nc` is left out.
    """
    if operands.get("when") is False:
        return
    if operands.get("when") is True:
        del operands["when"]
    if _GLOBAL_ACCESS.search(text):
        kernel.wait_for_earlier_launches()
    text = "@{when} " + text if "when" in operands else text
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
    body = f"  {statement};"
    if ".global.nc" in body:
        body = f"{IF_PROGRAMMATIC}\n{body.replace('.global.nc', '.global')}\n#else\n{body}\n#endif"
    source = f"__device__ __forceinline__ void {function}({', '.join(parameters)}) {{\n{body}\n}}\n"
    kernel.emit(tirx.Evaluate(cuda_func_call(function, *values, source_code=source)))


def result_of(kernel: KernelBuilder, name: str, dtype: str, text: str, **operands: Any) -> PrimExpr:
    """Emit an instruction that sets `{result}`, and give that register."""
    (result,) = kernel.registers(name, 1, dtype)
    instruction(kernel, text, result=Written(result), **operands)
    return result
