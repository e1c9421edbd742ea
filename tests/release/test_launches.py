"""A released pack's kernels get the launches that the release stored for them."""

import json
import lzma
import zipfile
from pathlib import Path

import pytest

from tcsched._search.pack.archive import Pack
from tcsched._workloads.spec import as_workload

PACKS = sorted(Path(__file__).parent.glob("*/packs/*.zip"))


@pytest.mark.parametrize("path", PACKS, ids=lambda path: f"{path.parents[1].name}-{path.stem}")
def test_grids_that_are_worked_out_equal_the_stored_ones(path):
    pack, compared = Pack(path), 0
    with zipfile.ZipFile(path) as archive:
        for entry in json.loads(archive.read("pack.json"))["workloads"]:
            for old in json.loads(lzma.decompress(archive.read(entry["kernels"]))):
                kernel = pack.build(as_workload(entry["workload"]), old["config"])
                assert kernel.workspace_bytes == old["workspace_bytes"]
                for launch, stored in zip(kernel.launches, old["launches"], strict=True):
                    assert [list(launch.grid), list(launch.block)] == [stored["grid"], stored["block"]]
                    assert bool(launch.limits) == bool(stored["tiling"])
                    compared += 1
    assert compared >= 4
