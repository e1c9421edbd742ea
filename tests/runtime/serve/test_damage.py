"""A library that was cut short or changed is refused before any of it runs."""

import shutil
import subprocess

import numpy as np
import pytest

import tcsched
from tcsched._base.errors import Refused
from tcsched._runtime.model.manifest import read_manifest
from tests.compiler.passes.models import model, op
from tests.runtime.serve.models import assert_outputs, inputs_for, two_layers_in_numpy


def test_a_library_that_is_cut_anywhere_is_refused(static, tmp_path):
    content, path = static.path.read_bytes(), tmp_path / "cut.so"
    for length in (0, 3, 40, *range(64, len(content), len(content) // 20), len(content) - 1):
        path.write_bytes(content[:length])
        words = "is damaged" if length < 64 else f"cut short, at {length:,} of {len(content):,} bytes"
        with pytest.raises(Refused, match=words):
            tcsched.load(path, "emulator")


def loaded_offsets(path):
    """By binutils' reading of the file, not ours."""
    lines = subprocess.run(["readelf", "-lW", path], check=True, capture_output=True, text=True).stdout.splitlines()
    segments = [(int(line.split()[1], 16), int(line.split()[4], 16)) for line in lines if " LOAD " in line]
    return [
        offset for start, size in segments for offset in np.linspace(max(start, 64), start + size - 1, 40, dtype=int)
    ]


def assert_each_flip_is_refused(library, offsets, path):
    content = library.read_bytes()
    manifest = content.rindex(b"tcsched-model-manifest")
    line_end = content.index(b"\n", manifest)
    for offset in (*offsets, *range(manifest, manifest + 40), *range(line_end - 26, line_end + 1)):
        path.write_bytes(content[:offset] + bytes([content[offset] ^ 4]) + content[offset + 1 :])
        with pytest.raises(Refused, match="is damaged"):
            read_manifest(path)


@pytest.mark.skipif(not shutil.which("readelf"), reason="it needs binutils")
def test_one_changed_bit_of_code_weights_or_manifest_is_refused(static, tmp_path):
    assert_each_flip_is_refused(static.path, [*range(40), *loaded_offsets(static.path)], tmp_path / "copy.so")


def test_so_it_is_in_an_archive(tmp_path):
    path = tcsched.compile(model(op.abs, ((4,), "float16")), "a100", tmp_path / "model.tar").path
    assert read_manifest(path).gpu == "a100"
    assert_each_flip_is_refused(path, range(0, path.stat().st_size, 997), tmp_path / "copy.tar")
    path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))  # as a transfer in text mode leaves it
    with pytest.raises(Refused, match="is damaged"):
        read_manifest(path)


@pytest.mark.skipif(not shutil.which("strip"), reason="it needs binutils")
def test_a_stripped_library_is_not_damaged(static, tmp_path):
    subprocess.run(["strip", "-o", tmp_path / "copy.so", static.path], check=True)
    assert_outputs(tcsched.load(tmp_path / "copy.so", "emulator")(inputs_for(0)), two_layers_in_numpy(**inputs_for(0)))
