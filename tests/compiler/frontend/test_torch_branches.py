"""torch.cond, which runs only the branch that is taken."""

import numpy as np
import pytest

import tcsched
from tests.compiler.frontend.support import assert_all_close, normal

torch = pytest.importorskip("torch")
from tests.compiler.frontend.torch_support import check, exported, in_pytorch  # noqa: E402

pytestmark = pytest.mark.slow
ROWS = [{0: torch.export.Dim("n")}]


def one_or_two_kernels(condition):
    return lambda x: torch.cond(
        condition(x), torch.neg, lambda x: x.softmax(1).view(-1, 2).softmax(1).view(-1, 4), (x,)
    )


@pytest.mark.parametrize(
    ("kind", "condition", "of_condition"),
    [("sizes", lambda x: x.shape[0] > 2, 0), ("data", lambda x: x[0, 0] > 0, 1)],
)
def test_a_saved_program_launches_only_the_branch_that_is_taken(tmp_path, kind, condition, of_condition):
    function = one_or_two_kernels(condition)
    torch.export.save(exported(function, normal(5, 4), dynamic=ROWS), tmp_path / "model.pt2")
    library = tcsched.compile(tmp_path / "model.pt2", "a100", tmp_path / "model.so")
    assert [each["decided_by"] for each in library.report["branches"]] == [kind]
    with tcsched.load(library.path, "emulator") as loaded:
        for x, launches in [(abs(normal(3, 4)), 1), (-abs(normal(2, 4)), 2)] * 3:
            assert_all_close(list(loaded({"tensors_0": x}).values()), in_pytorch(function, x))
            assert sum(loaded._session.launches.values()) == of_condition + launches


def test_nested_branches_that_give_different_lengths(tmp_path):
    def function(x):
        def inner(x):
            return torch.cond(x[0, 1] > 0, lambda x: torch.cat([x, x]), lambda x: x.sum(0, keepdim=True), (x,))

        return torch.cond(x[0, 0] > 0, inner, torch.sin, (x,)).softmax(0) + 1

    others = [(normal(4, 2) * 0.1 + np.float32(signs),) for signs in ((1, 1), (1, -1), (-1, 1))]
    check(tmp_path, function, normal(3, 2), dynamic=ROWS, others=others)


def test_a_branch_may_return_an_integer_and_read_a_length_back(tmp_path):
    def function(x):
        def selecting(x):
            return x[x > 0].sum(0, keepdim=True), 2

        y, count = torch.cond(x[0] > 0, selecting, lambda x: (x[:1] * 2, 3), (x,))
        return y * count

    check(tmp_path, function, np.float32([1, -2, 3]), others=[(np.float32([-1, 2, 3]),)])


class Experts(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.one, self.other = torch.nn.Linear(32, 16), torch.nn.Linear(32, 16)

    def forward(self, x, flag):
        return torch.cond(flag, lambda x: self.one(x).relu(), lambda x: self.other(x).sigmoid(), (x,))


@pytest.mark.parametrize("apart", [False, True])
def test_each_branch_is_one_fused_dense(tmp_path, apart):
    module, x = Experts().half().eval(), normal(16, 32, dtype="float16")
    program = torch.export.export(module, (torch.from_numpy(x), torch.tensor(True)))
    library = tcsched.compile(program, "a100", tmp_path / "m.so", weights=tmp_path / "w" if apart else None, check=True)
    assert (library.report["tensor_core_share"], library.report["launches"]) == (1, 1)
    for flag in (np.array(True), np.array(False)):
        found = library({"x": x, "flag": flag}, device="emulator")
        assert_all_close(list(found.values()), in_pytorch(module, x, flag), 1e-2)


def test_torch_compile_takes_a_branch_on_data_and_one_on_sizes(caplog):
    def forward(x):
        y = torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))
        return torch.cond(x.shape[0] > 3, torch.neg, torch.exp, (y,))

    caplog.set_level("INFO", "tcsched")
    torch.compiler.reset()
    fast = torch.compile(forward, backend="tcsched", fullgraph=True, dynamic=True, options={"device": "emulator"})
    for rows, sign in ((5, 1), (2, -1), (4, -1), (3, 1)):
        x = torch.from_numpy(abs(normal(rows, 7)) * sign)
        y = x.sin() if sign > 0 else x.cos()
        torch.testing.assert_close(fast(x), -y if rows > 3 else y.exp())
    (report,) = [record.report for record in caplog.records if hasattr(record, "report")]
    assert [each["decided_by"] for each in report["branches"]] == ["data", "sizes"]
