"""`compile` writes the file that `weights` names, and a user may well name their checkpoint there."""

import numpy as np
import onnx.parser
import pytest

import tcsched

MODEL = """
    <ir_version: 10, opset_import: ["" : 18]>
    layer (float[8, 2] x) => (float[8, 2] y) <float[2, 2] w = {1, 2, 3, 4}> { y = MatMul(x, w) }
"""


@pytest.mark.parametrize("content", [b"PK\x03\x04" + bytes(60), b"GGUF" + bytes(60), b"x"])
def test_a_checkpoint_of_another_format_is_not_overwritten(content, tmp_path):
    (checkpoint := tmp_path / "best.pt").write_bytes(content)
    with pytest.raises(tcsched.TcschedError, match="would overwrite the checkpoint"):
        tcsched.compile(onnx.parser.parse_model(MODEL), "a100", tmp_path / "layer.so", weights=checkpoint)
    assert checkpoint.read_bytes() == content


def test_weights_change_only_with_the_one_library_that_reads_them(tmp_path):
    weights, x = tmp_path / "w.safetensors", np.eye(8, 2, dtype="float32")

    def compile_to(name, first_weight):
        source = onnx.parser.parse_model(MODEL.replace("{1,", f"{{{first_weight},"))
        tcsched.compile(source, "a100", tmp_path / name, weights=weights)

    compile_to("a.so", 1)
    compile_to("a.so", 5)
    with pytest.raises(tcsched.TcschedError, match=r"compiled with 'a.so', and this model would overwrite.*'w'"):
        compile_to("b.so", 7)
    assert not (tmp_path / "b.so").exists()
    compile_to("b.so", 5)
    with pytest.raises(tcsched.TcschedError, match=r"'a.so' and 'b.so'"):
        compile_to("a.so", 7)
    with tcsched.load(tmp_path / "a.so", "emulator", weights=weights) as model:
        assert model({"x": x})["y"][0, 0] == 5
