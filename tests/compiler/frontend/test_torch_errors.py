"""Errors that depend on values, and lengths that do, against eager PyTorch."""

import numpy as np
import pytest

from tcsched._base.errors import CheckFailed, Refused
from tests.compiler.frontend.support import assert_all_close, normal

torch = pytest.importorskip("torch")

from tests.compiler.frontend.torch_support import check, compiled, exported, in_pytorch  # noqa: E402

functional = torch.nn.functional
X, AT = normal(3, 3), np.array([2, 0, 1])


def assert_raises_as_pytorch(run, function, *arrays, match):
    """Either both raise, or both give the same values."""
    try:
        wanted = in_pytorch(function, *arrays)
    except (IndexError, RuntimeError):
        with pytest.raises(CheckFailed, match=match):
            run(*arrays)
        return True
    assert_all_close(run(*arrays), wanted)
    return False


def test_an_embedding_names_its_module(tmp_path):
    class Words(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.words, self.norm = torch.nn.Embedding(10, 8), torch.nn.LayerNorm(8)

        def forward(self, ids):
            return self.norm(self.words(ids))

    module = Words()
    run = compiled(torch.export.export(module, (torch.tensor([1, 9]),)), tmp_path)
    message = "^the layer 'words/embedding' has an index out of range: it takes 0 to 9"
    raised = [assert_raises_as_pytorch(run, module, np.array(ids), match=message) for ids in ([11, 0], [0, -1], [1, 9])]
    assert raised == [True, True, False]


INDEXING = {
    "gather": lambda x, at: x.gather(0, at[None]),
    "index": lambda x, at: x[at, at.flip(0) * 0],
    "index_select": lambda x, at: x.index_select(1, at),
    "take": lambda x, at: x[0].take(at),
    "one_hot": lambda _, at: functional.one_hot(at, 3),
    "nll_loss": lambda x, at: functional.nll_loss(x, at, ignore_index=-4),
    "embedding_bag": lambda x, at: functional.embedding_bag(at[None], x),
    "scatter": lambda x, at: x.scatter(0, at[None], x),
    "scatter_reduce": lambda x, at: x.scatter_reduce(1, at[:, None], x, "mean", include_self=False),
    "index_put": lambda x, at: x.index_put((at,), x, accumulate=True),
    "index_add": lambda x, at: x.index_add(0, at, x),
    "index_copy": lambda x, at: x.index_copy(1, at, x),
    "index_fill": lambda x, at: x.index_fill(0, at, 7),
    "max_unpool": lambda x, at: functional.max_unpool1d(x[None, :, :1], at.view(1, 3, 1), 3),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", INDEXING)
def test_an_index_is_an_error_just_where_pytorch_makes_it_one(tmp_path, name):
    run = compiled(exported(INDEXING[name], X, AT), tmp_path)
    raised = [
        assert_raises_as_pytorch(run, INDEXING[name], X, np.array([first, 0, 1]), match="has an index out of range")
        for first in (3, -1, -4, 2)
    ]
    assert raised[0]
    assert not raised[-1]


@pytest.mark.slow
def test_divisions_and_assertions_raise_only_in_the_branch_that_is_taken(tmp_path):
    def dividing(x, y):
        torch._assert_async(x.min() > 0, "x must be positive")
        return x // y + x % y

    def function(x, y, limit):
        torch._check((limit.item() > 2) | (limit.item() < -2))
        return torch.cond(limit > 0, dividing, lambda x, y: x[y] + 1, (x, y))

    x, y, taken = np.array([4, 5]), np.array([3, -2]), np.array(3)
    run = compiled(exported(function, x, y, taken), tmp_path)
    for arrays, message in [
        ((x, y * 0, taken), "divides an integer by zero"),
        ((-x, y, taken), "fails an assertion: 'x must be positive'"),
        ((x, y, -taken), "has an index out of range"),
        ((x, y, np.array(1)), "fails an assertion"),
    ]:
        with pytest.raises(CheckFailed, match=message):
            run(*arrays)
    assert run(x, y, taken)[0].tolist() == (x // y + x % y).tolist()
    assert run(-x, y * 0, -taken)[0].tolist() == [-3, -3]


@pytest.mark.slow
def test_a_constant_divisor_of_zero_is_refused(tmp_path):
    with pytest.raises(Refused, match="it divides an integer by zero"):
        compiled(exported(lambda x: x // 0, AT), tmp_path)


@pytest.mark.slow
def test_torch_compile_raises_the_error(tmp_path):
    def function(x, at):
        torch._assert_async((x > -9).all(), "too low")
        return functional.embedding(at, x) * 2

    torch.compiler.reset()
    fast = torch.compile(function, backend="tcsched", fullgraph=True, options={"device": "emulator"})
    x, at = torch.from_numpy(X), torch.from_numpy(AT)
    with pytest.raises(CheckFailed, match="has an index out of range"):
        fast(x, at - 1)
    with pytest.raises(CheckFailed, match="fails an assertion: 'too low'"):
        fast(x - 20, at)
    assert torch.equal(fast(x, at), function(x, at))


def assigned(a, b, mask):
    a = a.clone()
    a[mask] = b[mask] * 2
    return a


@pytest.mark.slow
def test_an_assignment_needs_a_value_for_each_element_that_its_mask_selects(tmp_path):
    def function(x, mask, values):
        return x.index_put((mask,), values)

    run = compiled(exported(function, X, AT > 0, X[:2]), tmp_path)
    raised = [
        assert_raises_as_pytorch(run, function, X, least < AT, X[:2], match="more or fewer values than its mask")
        for least in (-1, 0, 1, 2)
    ]
    assert raised == [True, False, True, True]


MEETINGS = {
    "difference": lambda a, b, mask: a[mask] - b[mask],
    "stack": lambda a, b, mask: torch.stack([a[mask], b.masked_select(mask)]).amax(0),
    "where": lambda a, b, mask: torch.where(a[mask] > 0, b[mask], mask.nonzero()[:, 0]),
    "rows": lambda a, b, mask: a[mask[0]].T @ b[mask[0]],
    "loss": lambda a, b, mask: functional.mse_loss(a[mask], b[mask], reduction="sum"),
    "assignment": assigned,
    "two lengths": lambda a, b, mask: torch.cat([a[mask], b[~mask]]) + a.flatten(),
    "outer": lambda a, b, mask: a[mask][:, None] * b[b > 0],
}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[] if name == "difference" else pytest.mark.slow) for name in MEETINGS]
)
def test_lengths_that_depend_on_data_can_meet(tmp_path, name):
    b, mask = normal(3, 3, seed=1), np.array([[1, 0, 1], [0, 0, 1], [1, 1, 0]], bool)
    others = [(X, b, each) for each in (np.zeros_like(mask), np.eye(9, dtype=bool)[0].reshape(3, 3))]
    check(tmp_path, MEETINGS[name], X, b, mask, others=others)


@pytest.mark.slow
def test_lengths_that_differ_are_an_error(tmp_path):
    def function(a, b):
        return a[a > 0] - b[b > 0]

    a, b = np.array([1, -1, 2, 3], "float32"), np.array([-1, 5, 6, 9], "float32")
    run = compiled(exported(function, a, b), tmp_path)
    with pytest.raises(CheckFailed, match=r"fails an assertion: .*Eq\(u0, u1\)"):
        run(a, abs(b))
    assert run(a, b)[0].tolist() == [-4, -4, -6]


EXTREMES = {
    "max": lambda x, mask: x[mask].max(),
    "argmin": lambda x, mask: x[mask].argmin(0),
    "min of columns": lambda x, mask: tuple(x[mask].min(0)),
    "max of rows": lambda x, mask: x[mask].amax(1),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", EXTREMES)
def test_an_extreme_of_no_elements_is_an_error(tmp_path, name):
    run = compiled(exported(EXTREMES[name], X, AT > 0), tmp_path)
    raised = [
        assert_raises_as_pytorch(run, EXTREMES[name], X, mask, match=r"empty axis|Ne\(u0, 0\)")
        for mask in (AT < 0, AT > 1)
    ]
    assert raised == [name != "max of rows", False]
