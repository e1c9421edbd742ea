"""The header and the source file for a set of kernels."""

import json
import re
import string
from collections.abc import Sequence
from pathlib import Path

from tcsched._base.sizes import C_FUNCTIONS, names_in
from tcsched._base.version import VERSION
from tcsched._cuda.driver import FIRST_DRIVERS, needed_driver
from tcsched._runtime.arguments import ALIGNMENT
from tcsched._runtime.kernel import Kernel
from tcsched._runtime.launcher import TENSOR_MAP_L2_PROMOTION
from tcsched._tools.export.tables import Tables, braces, tensors_of
from tcsched._workloads.records import MAX_ELEMENTS, MAX_EXTENT, Workload

FORMAT = 1
FIRST_WORDS = "/* Written by tcsched export"

_FOLDER = Path(__file__).parent
_FIXED_PARTS = ("driver.c", "launch.c", "dlpack.c", "packed.c")


def function_name(name: str, workload: Workload) -> str:
    """It follows from the spec alone, so a program need not change when its kernels are tuned."""
    text = re.sub(r"=(?=\d)", "", str(workload)).replace("-", "m").replace(".", "p")
    return "_".join([name, *re.findall(r"[A-Za-z0-9]+", text)])


def header_text(name: str, kernels: Sequence[Kernel]) -> str:
    return string.Template((_FOLDER / "header.h").read_text()).substitute(
        name=name,
        version=VERSION,
        format=FORMAT,
        gpu=kernels[0].gpu.name,
        arch=kernels[0].gpu.arch,
        driver=needed_driver(_cuda_of(kernels)),
        alignment=ALIGNMENT,
        declarations="\n".join(_declaration(name, kernel) for kernel in kernels),
    )


def source_text(name: str, kernels: Sequence[Kernel]) -> str:
    cuda = _cuda_of(kernels)
    no_driver = f"no CUDA {cuda} driver ({FIRST_DRIVERS[cuda]} or later) was found"
    constants = {
        "CAPABILITY": kernels[0].gpu.capability,
        "OLDEST_DRIVER": 1000 * cuda,
        "NO_DRIVER_TEXT": json.dumps(no_driver + ("; for an older one, export with --cuda 12" if cuda > 12 else "")),
        "ALIGNMENT": ALIGNMENT,
        "L2_PROMOTION": TENSOR_MAP_L2_PROMOTION,
        "MAX_ELEMENTS": MAX_ELEMENTS,
        "MAX_EXTENT": MAX_EXTENT,
        "MAX_TENSORS": max(len(tensors_of(kernel)) for kernel in kernels),
        "MAX_RANK": max(len(tensor.shape) for kernel in kernels for tensor in tensors_of(kernel)),
        "MAX_EXTENTS": max(1, *(len(kernel.workload.dynamic) for kernel in kernels)),
        "MAX_ARGUMENTS": max(len(launch.args) for kernel in kernels for launch in kernel.program.launches),
    }
    parts = [
        f'{FIRST_WORDS}. It compiles as C99 or as C++. */\n#include "{name}.h"\n',
        "".join(f"#define {key} {value}\n" for key, value in constants.items()),
        C_FUNCTIONS,
        *((_FOLDER / part).read_text() for part in _FIXED_PARTS),
        f"const char* {name}_status_text(int status) {{ return status_text(status); }}\n",
        *(_definition(name, kernel, f"kernel{number}") for number, kernel in enumerate(kernels)),
    ]
    return "\n".join(parts)


def workspace_for_every_call(kernel: Kernel) -> int | None:
    """In bytes. None if it holds the rows of a norm, whose number only a call knows."""
    holds_rows = kernel.program.main_index and names_in(kernel.program.workspace_bytes)
    return None if holds_rows else kernel.most_workspace_bytes


def _cuda_of(kernels: Sequence[Kernel]) -> int:
    return max(kernel.cuda for kernel in kernels)


def _extent_parameters(kernel: Kernel) -> list[str]:
    return ["width" if key == "w" else key for key in kernel.workload.dynamic]  # `w` is the weight


def _signature(name: str, kernel: Kernel) -> str:
    parameters = [
        *(
            f"{'const ' * (tensor.name not in kernel.workload.updated)}void* {tensor.name}"
            for tensor in kernel.workload.inputs
        ),
        "void* out",
        *(f"int32_t {extent}" for extent in _extent_parameters(kernel)),
        "void* workspace",
        "void* stream",
    ]
    return f"int {function_name(name, kernel.workload)}({', '.join(parameters)})"


def _declaration(name: str, kernel: Kernel) -> str:
    lines = [
        str(kernel.workload),
        *(f"  {t.name}: {t.dtype}[{', '.join(map(str, t.shape))}]" for t in tensors_of(kernel)[:-1]),
        f"  config ({kernel.origin}): {json.dumps(kernel.config)}",
        f"  notes: {', '.join(kernel.notes)}",
    ]
    comment = "\n * ".join(line.replace("*/", "* /") for line in lines)
    function = function_name(name, kernel.workload)
    lines = [f"/* {comment}\n */"]
    if (nbytes := workspace_for_every_call(kernel)) is not None:
        lines.append(f"#define {function}_workspace_bytes ((size_t){nbytes})")
    if kernel.workload.dynamic:
        lines.append(f"{_workspace_signature(name, kernel)}; /* 0 if the extents are out of range */")
    return "\n".join([*lines, f"{_signature(name, kernel)};\n"])


def _workspace_signature(name: str, kernel: Kernel) -> str:
    parameters = ", ".join(f"int32_t {extent}" for extent in _extent_parameters(kernel))
    return f"size_t {function_name(name, kernel.workload)}_workspace_bytes_at({parameters})"


def _definition(name: str, kernel: Kernel, table: str) -> str:
    extents = f"  const int32_t extents[] = {braces(_extent_parameters(kernel))};\n"
    workspace = (
        f"{_workspace_signature(name, kernel)} {{\n{extents}"
        f"  return check_extents(&{table}, extents) ? 0 : bytes_at(&{table}, {table}.input_count + 1, extents);\n"
        f"}}\n\n"
    )
    return (
        f"{Tables(kernel, table).text}\n\n"
        f"{workspace if kernel.workload.dynamic else ''}"
        f"{_signature(name, kernel)} {{\n{extents}"
        f"  const void* tensors[] = {braces(tensor.name for tensor in tensors_of(kernel))};\n"
        f"  return run(&{table}, tensors, extents, stream);\n"
        f"}}\n\n"
        f"PACKED_FUNCTION({function_name(name, kernel.workload)}_packed, &{table})\n"
    )
