"""Errors that depend on values, in Relax modules: an index out of range, a zero divisor, a false assertion."""

import numpy as np
import pytest
import tvm
from tvm import relax, te, tirx

import tcsched
from tcsched._base.errors import CheckFailed, Failed, Refused
from tcsched._compiler.graph.checks import HAS_CHECKS
from tests.compiler.fallback.support import assert_all_equal, compiled, run, schedules
from tests.compiler.passes.models import const, model, op, reals


def layer(name, expr):
    return relax.BlockBuilder.current().emit(expr, name)


def replaced(array, where, value):
    array = array.copy()
    array[where] = value
    return array


def test_each_gather_and_scatter_names_its_layer_and_the_model_stays_usable(tmp_path):
    x, at = reals(5, 4, dtype="float32"), np.array([[0, -1], [-5, 3], [4, -4]])

    def body(x, *indices):
        rows = [op.strided_slice(each, [1], [0], [1]) for each in indices]
        first = op.strided_slice(x, [0, 1], [0, 0], [3, 1])
        pairs = [[op.take(each, const(axis), 1) for axis in (0, 1)] for each in indices]
        return relax.Tuple(
            [
                layer("take", op.take(x, rows[0], 0)),
                layer("elements", op.gather_elements(x, rows[1], 0)),
                layer("nd", op.gather_nd(x, indices[2])),
                layer("tensors", op.index_tensor(x, pairs[3])),
                layer("scatter", op.scatter_elements(x, rows[4], first, 0)),
                layer("scatter_nd", op.scatter_nd(x, indices[5], op.reshape(first, (3,)))),
                layer("put", op.index_put(x, pairs[6], op.reshape(first, (3,)))),
            ]
        )

    library, names = (
        compiled(tmp_path, body, x, *[at] * 7),
        ["take", "elements", "nd", "tensors", "scatter", "scatter_nd", "put"],
    )
    row, pair = at[:, 0], tuple(at.T)
    wanted = [x[row][:, None], x[row, :1], x[pair], x[pair], x.copy(), *[replaced(x, pair, x[:3, 0])] * 2]
    for number, each in enumerate(row):
        wanted[4][each, 0] = x[number, 0]
    faults = [((2, 0), 5), ((0, 0), -6), ((1, 1), 4), ((1, 1), -5), ((1, 0), 2**40), ((2, 1), 4), ((0, 0), -(2**63))]
    for number, (name, fault) in enumerate(zip(names, faults, strict=True)):
        with pytest.raises(CheckFailed, match=f"^the layer '{name}' has an index out of range"):
            run(library, x, *[at] * number, replaced(at, *fault), *[at] * (6 - number))
    assert_all_equal(run(library, x, *[at] * 7), wanted)


def test_explicit_modes_stay_and_an_axis_of_one_is_checked(tmp_path):
    x, at = reals(5, 4), np.array([7, -1, -6])

    def body(x, at, y):
        only_row = layer("only", op.take(op.strided_slice(x, [0], [0], [1]), y, 0))
        return relax.Tuple([op.take(x, at, 0, "clip"), op.take(x, at, 0, "wrap"), only_row])

    library = compiled(tmp_path, body, x, at, at)
    assert_all_equal(run(library, x, at, np.array([0, -1, 0])), [x[[4, 0, 0]], x[[2, 4, 4]], x[[0, 0, 0]]])
    with pytest.raises(CheckFailed, match="'only' has an index out of range: it takes -1 to 0"):
        run(library, x, at, np.array([0, 1, 0]))


def test_a_uint64_index_is_never_negative(tmp_path):
    x, small, huge = reals(5), np.array([4, 0], "uint64"), np.array([2**64 - 2, 2**63], "uint64")

    def body(x, at, any_size):
        return layer("rows", op.take(x, at, 0)), *(op.take(x, any_size, 0, mode) for mode in ("clip", "wrap", "nan"))

    library = compiled(tmp_path, body, x, small, huge)
    assert_all_equal(run(library, x, small, huge), [x[small], x[[4, 4]], x[huge % 5], [np.nan] * 2])
    with pytest.raises(CheckFailed, match="'rows' has an index out of range"):
        run(library, x, np.array([2**64 - 1, 0], "uint64"), huge)
    with pytest.raises(Refused, match="has an index out of range"):
        compiled(tmp_path, lambda x: op.take(x, const([2**64 - 1], "uint64"), 0), x)


def test_a_gather_has_no_more_rows_of_indices_than_of_data(tmp_path):
    x, at = reals(3, 4), np.array([[3], [0], [1], [2]])

    def body(x, at):
        return layer("picked", op.gather_elements(x, at, 1))

    with pytest.raises(Refused, match="'picked' has indices of length 4 along axis 0, where an operand has 3"):
        compiled(tmp_path, body, x, at)
    library = compiled(tmp_path, body, (("n", 4), "float16"), (("m", 1), "int64"))
    assert len(schedules(library)) == 1
    with pytest.raises(CheckFailed, match="'picked' has an index out of range"):
        run(library, x, at)
    assert_all_equal(run(library, x, at[:2]), [np.take_along_axis(x[:2], at[:2], 1)])


@pytest.mark.slow
def test_a_scatter_has_no_more_rows_of_indices_than_of_data_or_of_updates(tmp_path):
    x, at, new = reals(3, 4), np.array([[3], [0], [1], [2]]), reals(4, 1)
    types = (("n", 4), "float16"), (("m", 1), "int64"), (("k", 1), "float16")
    library = compiled(tmp_path, lambda *args: layer("written", op.scatter_elements(*args, 1)), *types)
    for operands in ((at, new), (at[:3], new[:2])):
        with pytest.raises(CheckFailed, match="'written' has an index out of range"):
            run(library, x, *operands)
    assert_all_equal(run(library, x, at[:2], new), [replaced(x, ([0, 1], [3, 0]), new[:2, 0])])


OWN_KERNELS = """
@I.ir_module
class Module:
    @T.prim_func(s_tir=True, private=True)
    def segment_means(x: T.Buffer((6,), "int32"), ends: T.Buffer((3,), "int32"), out: T.Buffer((2,), "int32")):
        for row in range(2):
            out[row] = 0
            for at in range(ends[row], ends[row + 1]):
                out[row] = out[row] + x[at]
            out[row] = out[row] // (ends[row + 1] - ends[row])

    @T.prim_func(s_tir=True, private=True)
    def count(counts: T.Buffer((2,), "int32"), bins: T.Buffer((3,), "int8")):
        for thread in T.thread_binding(1, "threadIdx.x"):
            for at in range(3):
                if bins[at] != T.int8(99):
                    counts[bins[at]] = counts[bins[at]] + 1

    @T.prim_func(s_tir=True, private=True)
    def pair(x: T.Buffer((6,), "int32"), start: T.Buffer((2,), "uint64"), out: T.Buffer((2,), "int32")):
        for at in range(1):
            with T.sblock("window"):
                window = T.match_buffer(x[T.int64(start[0]) : T.int64(start[0]) + 2], (2,), "int32", offset_factor=1)
                out[0] = window[0] + window[1]
                out[1] = x[start[1]]

    @R.function
    def main(
        x: R.Tensor((6,), "int32"), y: R.Tensor((3,), "int32"), z: R.Tensor((3,), "int32"),
        u: R.Tensor((3,), "int8"), v: R.Tensor((2,), "uint64"),
    ):
        first = R.call_tir(Module.segment_means, (x, y), R.Tensor((2,), "int32"))
        second = R.call_tir(Module.segment_means, (x, z), R.Tensor((2,), "int32"))
        counted = R.call_tir_inplace(Module.count, (second, u), [0], R.Tensor((2,), "int32"))
        picked = R.call_tir(Module.pair, (x, v), R.Tensor((2,), "int32"))
        return first, counted, picked
"""


def test_a_plain_kernel_checks_the_indices_and_divisors_that_it_reads(tmp_path):
    library = tcsched.compile(tvm.script.from_source(OWN_KERNELS), "a100", tmp_path / "model.so")
    assert schedules(library) == ["plain"] * 4
    good = [
        np.int32([2, 4, 6, 8, 10, 12]),
        np.int32([0, 2, 6]),
        np.int32([1, 2, 5]),
        np.int8([-1, 99, 1]),
        np.uint64([4, 2]),
    ]
    for number, where, value, message in [
        (1, 2, 7, "'first' has an index out of range"),
        (2, 0, -7, "'second' has an index out of range"),
        (2, 1, 1, "'second' divides an integer by zero"),
        (3, 0, 2, "'counted' has an index out of range"),
        (4, 0, 5, "'picked' has an index out of range"),
        (4, 1, 2**64 - 1, "'picked' has an index out of range"),
    ]:
        with pytest.raises(CheckFailed, match=message):
            run(library, *good[:number], replaced(good[number], where, value), *good[number + 1 :])
    assert_all_equal(run(library, *good), [[3, 9], [4, 10], [22, 6]])


@pytest.mark.parametrize("seed", [0, *(pytest.param(each, marks=pytest.mark.slow) for each in range(1, 4))])
def test_padding_raises_nothing_and_any_one_bad_element_does(tmp_path, seed):
    """A lane of padding loads 0, which is a zero divisor and, less 7, an index out of range. No launch is added."""
    random = np.random.default_rng(seed)
    columns, dtype = int(random.choice([3, 7, 13])), str(random.choice(["int8", "int32", "int64"]))
    divide, in_numpy = [(op.floor_divide, np.floor_divide), (op.floor_mod, np.mod), (op.mod, np.fmod)][seed % 3]
    table = np.arange(3, dtype="float32")

    def body(x, y):
        quotient = op.astype(layer("ratio", divide(const(100, dtype), x)), "float32")
        found = layer("lookup", op.take(const(table), y - const(7, dtype), 0))
        both = op.concat([op.nn.pad(quotient, [0, 0, 1, 2]), found], 1)
        return [op.sum(both, 1), op.permute_dims(both), op.sum(both, 0), op.cumsum(both, 1)][seed % 4]

    mod = model(body, *[(("n", columns), dtype)] * 2)
    library = tcsched.compile(mod, "a100", tmp_path / "model.so")
    assert schedules(library) == schedules(
        tcsched.compile(mod.with_attr(HAS_CHECKS, True), "a100", tmp_path / "bare.so")
    )
    for rows in (1, 2, 37):
        x, y = random.integers(1, 9, (rows, columns), dtype), random.integers(4, 10, (rows, columns), dtype)
        both = np.concatenate([np.pad(in_numpy(100, x), [(0, 0), (1, 2)]), table[y - 7]], 1)
        assert_all_equal(run(library, x, y), [[both.sum(1), both.T, both.sum(0), both.cumsum(1)][seed % 4]])
        where = random.integers(rows), random.integers(columns)
        with pytest.raises(CheckFailed, match="'ratio' divides an integer by zero"):
            run(library, replaced(x, where, 0), y)
        with pytest.raises(CheckFailed, match="'lookup' has an index out of range"):
            run(library, x, replaced(y, where, 10))


@pytest.mark.slow
def test_a_prim_func_is_checked_only_where_its_own_condition_holds(tmp_path):
    def element(x, at, by):
        return te.compute((3,), lambda i: tirx.if_then_else(at[i] != -100, x[at[i]] // by[i], tirx.const(0, "int64")))

    x, at = np.array([10, 20, 30]), np.array([2, -100, 0])
    library = compiled(
        tmp_path, lambda *args: layer("own", relax.BlockBuilder.current().call_te(element, *args)), x, x, x
    )
    assert_all_equal(run(library, x, at, np.array([3, 0, 5])), [[10, 0, 2]])
    with pytest.raises(CheckFailed, match="'own' has an index out of range"):
        run(library, x, replaced(at, 1, 3), x)
    with pytest.raises(CheckFailed, match="'own' divides an integer by zero"):
        run(library, x, at, replaced(x, 2, 0))


@pytest.mark.parametrize(
    ("fault", "failure"),
    [
        (lambda x: op.take(x, const([1]) + const([2]), 0), "has an index out of range: it takes -3 to 2"),
        (lambda x: op.floor_divide(const([4]), const([1, 0, 1])), "divides an integer by zero"),
    ],
)
def test_an_error_in_constants_is_refused_when_compiling(tmp_path, fault, failure):
    with pytest.raises(Refused, match=f"whatever the inputs are, the layer 'bad' {failure}"):
        compiled(tmp_path, lambda x: x + layer("bad", fault(x)), np.arange(3))


BRANCHES = """
@I.ir_module
class Module:
    @R.function(private=True)
    def share(x: R.Tensor((3,), "int64"), y: R.Tensor((3,), "int64")):
        return R.floor_divide(x, y)

    @R.function(pure=False)
    def main(x: R.Tensor((3,), "int64"), y: R.Tensor((3,), "int64"), z: R.Tensor((), "bool")):
        positive = R.assert_op(R.min(x) > R.const(0, "int64"), format="x must be positive")
        if z:
            result = R.take(x, R.const([0, 1, 3], "int64"), 0)
        else:
            result = Module.share(x, y)
        return result
"""


@pytest.mark.slow
def test_assertions_branches_and_called_functions(tmp_path):
    library = tcsched.compile(tvm.script.from_source(BRANCHES), "a100", tmp_path / "model.so")
    x = np.array([4, 6, 8])
    assert_all_equal(run(library, x, x // 2, np.array(False)), [[2, 2, 2]])
    with pytest.raises(CheckFailed, match="fails an assertion: 'x must be positive'"):
        run(library, -x, x, np.array(False))
    with pytest.raises(CheckFailed, match="divides an integer by zero"):
        run(library, x, x * 0, np.array(False))
    with pytest.raises(CheckFailed, match="has an index out of range"):
        run(library, x, x * 0, np.array(True))


@pytest.mark.slow
def test_the_check_of_a_compile_names_the_layer_and_passes_on_good_inputs(tmp_path):
    x, at = reals(5, 4), np.array([4, -5])
    mod = model(lambda x, at: layer("rows", op.take(x, at, 0)), x, at)
    assert tcsched.compile(mod, "a100", tmp_path / "good.so", check={"x": x, "y": at}).report["check"]["ok"]
    with pytest.raises(CheckFailed, match="cannot check on these inputs: the layer 'rows' has an index out of range"):
        tcsched.compile(mod, "a100", tmp_path / "bad.so", check={"x": x, "y": at * 2**30})
    assert not (tmp_path / "bad.so").exists()


def test_a_match_cast_between_two_axes_is_checked(tmp_path):
    def body(x, y):
        return x - relax.BlockBuilder.current().match_cast(op.abs(y), x.ty)

    library, x = compiled(tmp_path, body, (("n",), "int32"), (("m",), "int32")), np.arange(5, dtype="int32")
    assert_all_equal(run(library, x * 3, -x), [x * 2])
    for shorter in ((x, x[:3]), (x[:3], x)):
        with pytest.raises(Failed, match="two tensors have different lengths"):
            run(library, *shorter)


@pytest.mark.slow
def test_a_loss_checks_the_targets_that_it_does_not_ignore(tmp_path):
    x, at = reals(2, 3, dtype="float32"), np.array([-100, 2])
    library = compiled(tmp_path, lambda x, at: layer("loss", op.nn.nll_loss(x, at, None, "sum", -100)), x, at)
    assert_all_equal(run(library, x, at), [-x[1, 2]])
    with pytest.raises(CheckFailed, match="'loss' has an index out of range"):
        run(library, x, at + 1)


@pytest.mark.slow
def test_a_region_must_name_one_of_the_images(tmp_path):
    x, region = reals(2, 1, 4, 4, dtype="float32"), np.array([[1, 0, 0, 3, 3]], "float32")
    library = compiled(tmp_path, lambda *args: layer("pool", op.vision.roi_pool(*args, (1, 1), 1.0)), x, region)
    assert run(library, x, region)[0].item() == x[1].max()
    with pytest.raises(CheckFailed, match="'pool' has an index out of range: it takes 0 to 1"):
        run(library, x, region * 2)
