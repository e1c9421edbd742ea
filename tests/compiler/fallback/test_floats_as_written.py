"""PrimFuncs that TVM compiles for us, as plain kernels or to fold constants, keep their float arithmetic."""

import numpy as np
import pytest
from tvm import relax, te, tirx

from tests.compiler.fallback.support import assert_all_equal, compiled, run, schedules
from tests.compiler.passes.models import const, nn, op

VALUES = [0.25, 1e-5, 21, 35, 1.5, np.inf, np.nan, -3.75, 91]


def loops(x):
    def body(inputs, outputs):
        value = inputs[0][column := tirx.Var("column", "int32")]
        shift, divisor = (tirx.const(number, x.dtype) for number in (1536, 14))
        found = (value + shift) - shift, value / divisor, value - value
        stores = [tirx.BufferStore(outputs[0], each, [row, column]) for row, each in enumerate(found)]
        return tirx.For(column, 0, len(VALUES), tirx.ForKind.SERIAL, tirx.SeqStmt(stores))

    return te.extern((3, x.shape[0]), [x], body, dtype=str(x.dtype))


def wanted(x):
    with np.errstate(invalid="ignore"):
        return [np.stack([(x + 1536) - 1536, x / 14, x - x])]


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_a_plain_kernel(tmp_path, dtype):
    x = np.array(VALUES, dtype)
    library = compiled(tmp_path, lambda x: relax.BlockBuilder.current().call_te(loops, x), x)
    assert schedules(library) == ["plain"]
    assert_all_equal(run(library, x), wanted(x))


def test_a_folded_function(tmp_path):
    x, zeros = np.array(VALUES, "float32"), np.zeros(1, "float32")
    library = compiled(tmp_path, lambda y: y + relax.BlockBuilder.current().call_te(loops, const(x)), zeros)
    assert [launch["operators"] for launch in library.report["fallback"]] == [["add"]]
    assert_all_equal(run(library, zeros), wanted(x))


def test_a_folded_quantize_rounds_ties_to_even(tmp_path):
    ties, zeros = (np.arange(-2000, 2000, dtype="float32") + 0.5) * 14, np.zeros(1, "int16")
    quantized = op.quantize(const(ties), const(14, "float32"), const(0, "int16"), out_dtype="int16")
    library = compiled(tmp_path, lambda y: y + quantized, zeros)
    assert [launch["operators"] for launch in library.report["fallback"]] == [["add"]]
    assert_all_equal(run(library, zeros), [np.rint(ties / 14)])


def test_a_pool_of_only_padding_is_not_moved_before_its_dequantize(tmp_path):
    def pooled(real):
        return nn.max_pool2d(real, pool_size=2, padding=2)

    x = np.arange(16, dtype="int8").reshape(1, 1, 4, 4)
    quantized = compiled(tmp_path, lambda x: pooled(op.dequantize(x, const(0.5, "float32"), const(0, "int8"))), x)
    (found,) = run(quantized, x)
    assert found[0, 0, 0, 0] <= np.finfo("float32").min
    assert found[0, 0, 2:5, 2:5].tolist() == (x[0, 0, 1:, 1:] / 2).tolist()
