"""From groups of tensors to a program of one launch."""

import hashlib
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass

from tcsched._base.sizes import symbol
from tcsched._compiler.fallback.cuda.memory import Buffer
from tcsched._compiler.fallback.cuda.writer import Writer
from tcsched._compiler.fallback.groups import Group, LastBlock
from tcsched._compiler.fallback.ir.checks import Check
from tcsched._compiler.fallback.ir.from_tir import as_size
from tcsched._compiler.fallback.ir.indices import ZERO, less
from tcsched._compiler.fallback.ir.tensors import Gemm, Permutation, Reduction, Tensor, Window, walk
from tcsched._compiler.fallback.ir.values import Value
from tcsched._compiler.fallback.schedules import gemm, rows, tiles
from tcsched._compiler.fallback.schedules.lanes import Work
from tcsched._kernels.toolchain.dependent_launch import WAIT
from tcsched._runtime.program import FLAGS, Argument, Launch, Pointer, Program, Scalar

_SCHEDULES = {
    type(None): tiles.elementwise,
    Window: tiles.window,
    Permutation: tiles.window,
    Reduction: rows.reduction,
    Gemm: gemm.gemm,
}


@dataclass(frozen=True)
class Fusion:
    """A fused kernel's program, and what each name in it stands for. Equal sources have equal names."""

    name: str
    schedule: str
    program: Program  # its source needs the prelude, and it has no launch if its outputs are always empty
    inputs: dict[str, Tensor]
    outputs: dict[str, Tensor]
    extents: dict[str, Value]
    checks: list[Check]  # in the order of their flags


def write_kernel(groups: Sequence[Group], last_block: LastBlock | None = None) -> Fusion:
    inputs = list(dict.fromkeys(each for group in groups for each in group.inputs))
    outputs = [each for group in groups for each in group.outputs]
    among_blocks = []  # what one block writes and another reads
    if last_block:
        inputs.append(last_block.counter)
        outputs += last_block.group.outputs
        among_blocks = [last_block.counter, *last_block.group.inputs]
    buffers = {
        each: Buffer(f"{prefix}{number}", each.dtype, each.size)
        for prefix, tensors in (("in", inputs), ("out", outputs))
        for number, each in enumerate(tensors)
    }
    grids = [_SCHEDULES[type(group.anchor)](Work(group, buffers)) for group in groups]
    if last_block:
        grids = [rows.with_last_block(grids[0], Work(last_block.group, buffers), buffers[last_block.counter])]
    (threads,), blocks = {grid.threads for grid in grids}, sum((grid.blocks for grid in grids), ZERO)
    writer = Writer()
    writer.line(f"{WAIT}();")
    block, thread = writer.variable("block", "blockIdx.x", blocks), writer.variable("thread", "threadIdx.x", threads)
    start = ZERO
    for grid in (grid for grid in grids if grid.blocks != 0):
        if len(grids) == 1:
            grid.write(writer, block, thread)
            break
        with writer.scope(f"if ({writer.name(less(block, start + grid.blocks))})"):
            grid.write(writer, writer.variable("block", writer.index(block - start), grid.blocks), thread)
            writer.line("return;")
        start += grid.blocks

    pointers = [
        f"{buffer.c_type}* {buffer.name}"
        if each in among_blocks
        else f"{'const ' * (each in inputs)}{buffer.c_type}* RESTRICT {buffer.name}"
        for each, buffer in buffers.items()
    ]
    parameters = textwrap.indent(",\n".join(pointers + writer.parameters()), "    ")
    definition = "\n".join([f"(\n{parameters}) {{", *writer.lines, "}\n"])
    schedule = max((grid.schedule for grid in grids), key=lambda each: each != "elementwise")
    name = f"{schedule.replace(' ', '_')}_{hashlib.sha256(f'{threads}{definition}'.encode()).hexdigest()[:12]}"
    source = f'extern "C" __global__ void __launch_bounds__({threads}) {name}{definition}'

    in_grid = (each for each in walk(list(blocks.factors())) if each.op == "size")
    names = {size: f"size{number}" for number, size in enumerate(dict.fromkeys((*writer.sizes, *in_grid)))}
    args: list[Argument] = [Pointer(buffer.name, buffer.alignment) for buffer in buffers.values()]
    args += [Scalar(symbol(names[size]), "int32" if size.high < 2**31 else "int64") for size in writer.sizes]
    args += [Pointer(FLAGS, alignment=1)] * bool(writer.checks)
    # The kernel's integer types and its registers are chosen for the model's ranges.
    limits = tuple((symbol(extent), size.high) for size, extent in names.items())
    launch = Launch(name, (as_size(blocks, names), 1, 1), (threads, 1, 1), 0, tuple(args), limits)
    return Fusion(
        name,
        schedule,
        Program(source, (launch,) if blocks != 0 else ()),
        inputs={buffers[each].name: each for each in inputs},
        outputs={buffers[each].name: each for each in outputs},
        extents={extent: size for size, extent in names.items()},
        checks=list(writer.checks),
    )
