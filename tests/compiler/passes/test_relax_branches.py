"""A Relax module's own `If`."""

import numpy as np
import pytest
import tvm

import tcsched
from tests.compiler.frontend.support import assert_all_close, normal

SOURCE = """
@I.ir_module
class Module:
    @R.function
    def main(x: R.Tensor((4, 4), "float32"), c: R.Tensor((), "bool")):
        if c:
            y = R.nn.softmax(R.nn.softmax(R.nn.softmax(x, 0), 1), 0)
        else:
            y = R.nn.softmax(R.nn.softmax(R.nn.softmax(x, 1), 0), 1)
        return R.nn.softmax(R.nn.softmax(y, 1), 0)
"""


def softmaxes(x, axes):
    for axis in axes:
        x = np.exp(x) / np.exp(x).sum(axis, keepdims=True)
    return x


@pytest.mark.slow
def test_each_branch_allocates_the_storage_that_it_uses(tmp_path):
    x = normal(4, 4)
    mod, inputs = tvm.script.from_source(SOURCE), {"x": x, "c": np.array(False)}
    library = tcsched.compile(mod, "a100", tmp_path / "model.so", check=inputs)
    assert [each["decided_by"] for each in library.report["branches"]] == ["inputs"]
    for c, axes in [(False, (1, 0, 1, 1, 0)), (True, (0, 1, 0, 1, 0))] * 3:
        assert_all_close(list(library({"x": x, "c": np.array(c)}, device="emulator").values()), [softmaxes(x, axes)])
