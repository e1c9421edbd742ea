"""PyTorch's while_loop, scan and map."""

import numpy as np
import pytest

from tcsched._base.errors import Refused
from tcsched._compiler.frontend.load import load_model
from tcsched._runtime.model.manifest import read_manifest
from tests.compiler.frontend.support import normal

torch = pytest.importorskip("torch")
from torch._higher_order_ops import map as map_rows  # noqa: E402
from torch._higher_order_ops import scan, while_loop  # noqa: E402

from tests.compiler.frontend.torch_support import check, exported  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
LENGTH = {0: torch.export.Dim("length")}


@pytest.mark.slow
def test_a_while_loop_that_data_ends(tmp_path):
    def function(x):
        return while_loop(lambda n, v: v.abs().sum() > 1, lambda n, v: (n + 1, v / 2), (torch.tensor(0), x))

    steps, _ = check(tmp_path, function, normal(3, 2) * 40, dynamic=[LENGTH], others=[(np.zeros((2, 2), "float32"),)])
    assert steps > 5


@pytest.mark.full
@pytest.mark.parametrize("start", [0, torch.tensor(0)], ids=["number", "tensor"])
def test_a_while_loop_on_a_counter_is_counted_by_the_host(tmp_path, start):
    def function(x, h):
        def step(n, v):
            return n + 1, torch.tanh(v + x.sum(0) * n)

        return while_loop(lambda n, v: n < x.shape[0], step, (start, h))[1]

    check(tmp_path, function, normal(4, 3), normal(3), dynamic=[LENGTH, None], others=[(normal(9, 3), normal(3))])
    manifest = read_manifest(tmp_path / "model.so")
    assert {call.steps for call in manifest.calls} - {1} == set(manifest.axes)


@pytest.mark.full
def test_a_while_loop_may_index_by_its_counter(tmp_path):
    def function(x):
        def step(n, out):
            torch._check((at := n.item()) >= 0)
            torch._check(at < x.shape[0])
            (out := out.clone())[at] = x[at] + out.sum(0)
            return n + 1, out

        return while_loop(lambda n, out: n < x.shape[0], step, (torch.tensor(0), torch.zeros_like(x)))[1]

    check(tmp_path, function, normal(4, 3), dynamic=[LENGTH], others=[(normal(7, 3),)])


@pytest.mark.full
def test_a_scan_and_a_map(tmp_path):
    def function(x, h, of_input, of_state):
        def step(v, row):
            v = torch.tanh(row @ of_input + v @ of_state)
            return v, v.sum()

        return *scan(step, h, x, reverse=True), map_rows(lambda row, by: row.cumsum(0) * by, x, h)

    rest = normal(2, 4), *(normal(4, 4, seed=seed, scale=0.4) for seed in range(2))
    check(
        tmp_path,
        function,
        normal(3, 2, 4),
        *rest,
        dynamic=[LENGTH, None, None, None],
        others=[(normal(7, 2, 4), *rest)],
    )
    manifest = read_manifest(tmp_path / "model.so")
    assert [call.steps for call in manifest.calls if "matmul" in call.operators] == [1, *manifest.axes]


@pytest.mark.full
def test_an_operator_of_a_step_that_cannot_be_imported_is_named_once():
    def function(x):
        return while_loop(lambda n, v: n < 3, lambda n, v: (n + 1, torch.special.i0e(v)), (torch.tensor(0), x))

    with pytest.raises(Refused, match=r"^cannot import the operator 'aten.special_i0e.default' \(node"):
        load_model(exported(function, normal(3)))
