"""A template is one folder: the rest of tcsched knows it only through the interface."""

import ast
import functools
from pathlib import Path

import numpy as np
import pytest

import tcsched
from tcsched._cuda.gpus import GPUS
from tcsched._kernels.configs.rank import describe_kernels
from tcsched._kernels.templates.registry import TEMPLATES
from tcsched._runtime.emulated import emulate
from tcsched._workloads.spec import OPERATORS, as_workload
from tests.search.log import records

PACKAGE = Path(tcsched.__file__).parent


@functools.cache
def strings_in(path):
    return {node.value for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.Constant)}


@pytest.mark.parametrize("name", TEMPLATES)
def test_only_its_own_folder_holds_a_templates_name(name):
    # The emulator knows the PTX instructions that templates are named after.
    files = [path for path in PACKAGE.rglob("*.py") if "emulator" not in path.parts]
    naming = {path.parent for path in files if "templates" in path.parts and name in strings_in(path)}
    assert naming == {PACKAGE / "_kernels" / "templates" / name}
    is_operator = name in OPERATORS
    assert is_operator or not [path for path in files if "templates" not in path.parts and name in strings_in(path)]


def test_an_old_record_keeps_its_meaning_when_a_knob_is_added(tmp_path, monkeypatch):
    old = records.config(template="wmma")
    del old["fragment_m"]
    log = records.write(tmp_path / "old.jsonl", records.record(old, gpu="t4"))
    monkeypatch.setattr(type(TEMPLATES["wmma"]), "added_knobs", {"fragment_m": 32})
    assert tcsched.build(records.SPEC, "t4", log=log).config == {**old, "fragment_m": 32}
    assert tcsched.build(records.SPEC, "t4", old).config["fragment_m"] == 16  # a partial config gets today's default


@pytest.mark.parametrize(
    ("template", "rows", "columns"), [("mma", 4096, 2048), ("mma", 4096, 512), ("wmma", 1536, 512)]
)
def test_the_cost_model_has_the_kernels_own_block_order(template, rows, columns):
    spec = f"dense:m={rows},n={columns},k=16"
    kernel = tcsched.build(spec, "a100", records.config(128, template, block_n=128))
    (group_rows,) = describe_kernels(as_workload(spec), GPUS["a100"], [kernel.config]).group_rows.astype(int).tolist()
    inputs = [np.zeros(tensor.shape, tensor.dtype) for tensor in kernel.workload.inputs]

    def tile_of(block):
        emulation = emulate(kernel, inputs, blocks=lambda index, grid: [block])
        first = emulation.runs[0].written(emulation.output)[0]
        return tuple(index // 128 for index in divmod(first, columns))

    assert [tile_of(group_rows - 1), tile_of(group_rows)] == [(group_rows - 1, 0), (0, 1)]
