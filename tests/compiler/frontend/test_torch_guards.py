"""At every size, a compiled model gives what its exported program gives, or refuses and names the condition."""

import itertools
import random

import numpy as np
import pytest

import tcsched
from tcsched._base.conditions import holds
from tcsched._base.errors import CheckFailed, Refused
from tcsched._compiler.frontend.load import load_model
from tcsched._compiler.graph.attributes import CONDITIONS
from tests.compiler.frontend.support import assert_all_close, normal

torch = pytest.importorskip("torch")
Dim = torch.export.Dim

from tests.compiler.frontend.torch_support import compiled, exported, in_pytorch  # noqa: E402


def admits(mod, *shapes):
    """Whether the module's ranges and conditions let these shapes in."""
    main, sizes = mod["main"], {}
    for param, shape in zip(main.params, shapes, strict=True):
        for dim, size in zip(param.ty.shape.values, shape, strict=True):
            if hasattr(dim, "name") and sizes.setdefault(dim.name, size) != size:
                return False
    lows, highs = (main.attrs.get(f"tir_var_{end}_bound", {}) for end in ("lower", "upper"))
    in_range = all(lows.get(name, 1) <= size <= highs.get(name, size) for name, size in sizes.items())
    return in_range and all(holds(str(each), sizes) for each in mod.attrs.get(CONDITIONS, []))


def branching(predicate):
    return lambda x: x + 1 if predicate(*x.shape) else x - 1


@pytest.mark.parametrize(
    ("predicate", "traced", "same_side", "other_side", "named"),
    [
        (lambda b, s: b % 2 == 0, (5, 3), (1, 1), (4, 3), "% 2 != 0"),
        pytest.param(lambda b, s: b >= s, (6, 4), (1, 1), (1, 2), "[<>]=", marks=pytest.mark.slow),
        pytest.param(lambda b, s: b * s > 16, (6, 4), (1, 17), (4, 4), "16", marks=pytest.mark.slow),
    ],
)
def test_the_other_side_of_a_branch_is_refused(tmp_path, predicate, traced, same_side, other_side, named):
    function = branching(predicate)
    torch.export.save(exported(function, normal(*traced), dynamic=[{0: Dim.AUTO, 1: Dim.AUTO}]), tmp_path / "net.pt2")
    run = compiled(tmp_path / "net.pt2", tmp_path)
    assert_all_close(run(normal(*same_side)), in_pytorch(function, normal(*same_side)))
    with pytest.raises(Refused, match=f"traced for sizes where .*{named}"):
        run(normal(*other_side))


@pytest.mark.parametrize("seed", [*range(4), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(4, 16))])
def test_a_random_branch_admits_the_sizes_that_its_program_admits(tmp_path, seed):
    rng = random.Random(seed)
    terms = ["b", "s", "b * s", "b + s", "b % 2", "s % 3", "b // 2", "b - 2", "s - 1", "b * s % 4", "b / s"]
    source = f"{rng.choice(terms)} {rng.choice(['==', '!=', '<', '>', '>='])} {rng.choice([*'0126', 's + 1', '2 * b'])}"
    predicate = eval(f"lambda b, s: {source}")
    options = {"prefer_deferred_runtime_asserts_over_guards": seed % 3 == 0}
    program = exported(branching(predicate), normal(7, 5), dynamic=[{0: Dim.AUTO, 1: Dim.AUTO}], **options)
    torch.export.save(program, tmp_path / "net.pt2")
    module, mod = program.module(), load_model(tmp_path / "net.pt2" if seed % 2 else program)
    for shape in itertools.product(range(1, 9), repeat=2):
        try:
            runs = module(torch.zeros(shape)) is not None
        except (AssertionError, RuntimeError):
            runs = False
        assert admits(mod, shape) == runs, (source, shape)


@pytest.mark.parametrize(
    "function",
    [
        torch.squeeze,
        lambda x: x.squeeze(0),
        lambda x: torch.ones_like(x[:2]),
        lambda x: x.topk(2, 0)[0],
        lambda x: x.unfold(0, 2, 1).sum(0),
        lambda x: torch.nn.functional.pad(x.T[None], (1, 1), "reflect"),
    ],
)
def test_what_pytorch_traces_as_if_no_axis_were_1_is_refused_at_1(function):
    program = exported(function, normal(5, 3), dynamic=[{0: Dim.AUTO}])
    mod = load_model(program)
    assert admits(mod, (6, 3))
    assert not admits(mod, (1, 3))
    with pytest.raises(Refused):
        load_model(program, {"tensors_0": (1, 3)})


@pytest.mark.slow
def test_a_slice_that_was_traced_for_any_size_takes_an_axis_of_1(tmp_path):
    def function(x):
        return x[:2] / x[:2].shape[0], x[:2].flip(0), x[:2].mean(0)

    with torch.fx.experimental._config.patch(backed_size_oblivious=True):
        torch.export.save(exported(function, normal(5, 3), dynamic=[{0: Dim.AUTO}]), tmp_path / "net.pt2")
    run = compiled(tmp_path / "net.pt2", tmp_path)
    for x in (normal(1, 3), normal(2, 3), normal(4, 3)):
        assert_all_close(run(x), in_pytorch(function, x))


def test_a_squeezed_tensor_that_is_given_a_shape_again_takes_a_batch_of_1():
    program = exported(lambda x: x.squeeze().view(x.shape[0], 3), normal(5, 3, 1), dynamic=[{0: Dim.AUTO}])
    assert admits(load_model(program), (1, 3, 1))


@pytest.mark.slow
def test_squeezing_a_length_that_depends_on_data_fails_at_1(tmp_path):
    run = compiled(exported(lambda x: x.nonzero().squeeze(), np.ones(3)), tmp_path)
    assert run(np.array([1.0, 0, 1]))[0].tolist() == [0, 2]
    with pytest.raises(CheckFailed, match="axis of length 1"):
        run(np.array([1.0, 0, 0]))


@pytest.mark.slow
def test_the_check_finds_sizes_that_meet_the_guards(tmp_path):
    function = branching(lambda b, s: b % 2 == 1 and b * s > 100)
    program = exported(function, normal(15, 9), dynamic=[{0: Dim.AUTO, 1: Dim.AUTO}])
    assert tcsched.compile(program, "a100", tmp_path / "net.so", check=True).report["check"]["ok"]


class Nested(torch.nn.Module):
    def forward(self, a, a_b):
        return a["b"] + (a_b.sum() if a["b"].shape[0] % 2 else 0)


@pytest.mark.parametrize("strict", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_guard_is_about_the_input_that_it_names(tmp_path, strict):
    inputs, free = ({"b": torch.ones(5)}, torch.ones(4)), {0: Dim.AUTO}
    program = torch.export.export(Nested(), inputs, dynamic_shapes=({"b": free}, free), strict=strict)
    torch.export.save(program, tmp_path / "net.pt2")
    mod = load_model(tmp_path / "net.pt2")
    assert [admits(mod, (3,), (2,)), admits(mod, (2,), (3,))] == [True, False]


def test_a_guard_that_cannot_be_checked_is_refused():
    program = exported(torch.neg, normal(5), dynamic=[{0: Dim.AUTO}])
    program._guards_code = ["math.cos(L['tensors'][0].size()[0]) > 0"]
    with pytest.raises(Refused, match=r"math\.cos.*cannot check"):
        load_model(program)


def tiny(family):
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 50, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4}
    if family == "resnet":
        sizes = {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1]}
    elif family == "llama":
        sizes |= {"num_key_value_heads": 2, "intermediate_size": 32}
    return transformers.AutoModel.from_config(transformers.AutoConfig.for_model(family, **sizes)).eval()


@pytest.mark.slow
@pytest.mark.parametrize("as_assertions", [False, pytest.param(True, marks=pytest.mark.full)])
@pytest.mark.parametrize("family", ["resnet", "bert", "gpt2", "llama"])
def test_ordinary_models_take_a_batch_and_a_length_of_1(tmp_path, family, as_assertions):
    model, tokens = tiny(family), np.ones((2, 7), "int64")
    batch, length, past = (Dim(name, min=1, max=64) for name in ("batch", "length", "past"))

    def with_a_cache(tokens, keys, values):
        cache = pytest.importorskip("transformers").DynamicCache()
        cache.update(keys, values, 0)
        return model(tokens, past_key_values=cache)[0], cache.layers[0].keys

    free = {0: batch, 1: length} if as_assertions or family == "bert" else {0: Dim.AUTO, 1: Dim.AUTO}
    function, inputs, dynamic, least = {
        "resnet": (lambda x: model(x)[0], [normal(2, 3, 32, 32)], [{0: batch}], [(1, 3, 32, 32)]),
        "llama": (
            with_a_cache,
            [tokens, normal(2, 2, 5, 8), normal(2, 2, 5, 8)],
            [free, *[{0: free[0], 2: past if as_assertions else Dim.AUTO}] * 2],
            [(1, 1), (1, 2, 1, 8), (1, 2, 1, 8)],
        ),
    }.get(family, (lambda ids, mask: model(ids, attention_mask=mask)[0], [tokens] * 2, [free] * 2, [(1, 1)] * 2))
    program = exported(function, *inputs, dynamic=dynamic, prefer_deferred_runtime_asserts_over_guards=as_assertions)
    torch.export.save(program, tmp_path / "net.pt2")
    mod = load_model(tmp_path / "net.pt2")
    assert admits(mod, *least), list(mod.attrs[CONDITIONS])
