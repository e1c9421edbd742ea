"""`compile` writes the file that `weights` names, and a user may well name their checkpoint there."""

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
