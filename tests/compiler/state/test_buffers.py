"""A buffer that a program changes belongs to the loaded model."""

import copy
import random

import numpy as np
import pytest

import tcsched
from tcsched._base.errors import CheckFailed, Refused
from tests.compiler.state.support import (
    Stateful,
    assert_steps_agree,
    call,
    compile_module,
    normal,
    operators_of,
    torch,
)

CACHE = (2, 3, 8, 4)  # batch, heads, capacity, width
BATCH = torch.arange(2)


def append(self, rows):
    self.cache.index_copy_(2, torch.arange(rows.shape[2]) + self.length, rows * self.scale)
    self.length.add_(rows.shape[2])
    self.scale.mul_(2)
    return self.cache.sum(3), self.length.clone()


def rows(count, seed=0):
    return (normal(2, 3, count, 4, seed=seed),)


@pytest.fixture(scope="module")
def appending(tmp_path_factory):
    module = Stateful(append, cache=torch.zeros(CACHE), length=torch.tensor(0), scale=torch.tensor([1.0, 2, 3, 4]))
    dynamic = [{2: torch.export.Dim("new", max=8)}]
    return module, compile_module(module, rows(3), tmp_path_factory.mktemp("state"), dynamic, "h100", check=True)


def test_each_loaded_copy_has_its_own_state_and_reset_restores_it(appending):
    module, compiled = appending
    steps = [rows(count, seed) for seed, count in enumerate((3, 1, 1, 1, 1))]  # the later ones are replayed graphs
    with tcsched.load(compiled.path, "emulator") as first, tcsched.load(compiled.path, "emulator") as second:
        assert str(first.state["cache"]) == "cache: float32[2, 3, 8, 4]"
        reference = copy.deepcopy(module)
        assert_steps_agree(first, reference, steps[:2])
        assert_steps_agree(second, copy.deepcopy(module), steps)
        assert_steps_agree(first, reference, steps[2:])
        first.reset()
        assert_steps_agree(first, copy.deepcopy(module), steps[::-1])
    assert compiled.report["memory"]["state"] == 4 * np.prod(CACHE) + 8 + 16
    assert "copy_state" not in operators_of(compiled)


def test_a_full_cache_is_an_error_that_leaves_the_state_sound(appending):
    module, compiled = appending
    with tcsched.load(compiled.path, "emulator") as model:
        reference = copy.deepcopy(module)
        assert_steps_agree(model, reference, [rows(7)])
        with pytest.raises(CheckFailed, match=r"room for 8.*full"):
            call(model, *rows(2, 1))
        assert_steps_agree(model, reference, [rows(1, 2)])
        for _ in range(2):
            with pytest.raises(CheckFailed, match="full"):
                call(model, *rows(1))
        model.reset()
        assert_steps_agree(model, copy.deepcopy(module), [rows(8)])


def by_index(self, x, at):
    self.cache[:, :, at[0]] = x


def by_sequence(self, x, at):
    self.cache[BATCH[:, None], :, at] = x.transpose(1, 2)


def by_scatter(self, x, at):
    self.cache.scatter_(2, at[:, None, :, None].expand(x.shape), x)


def by_slots(self, x, at):
    self.cache[at[0] % 2, :, at[1]] = x[0].transpose(0, 1)


def by_pages(self, x, at):
    self.cache[:, at[0] % 3, at[1]] = x[:, 0]


def from_the_end(self, x, at):
    self.cache[:, :, at[0] - 4] = x


def by_slice(self, x, at):
    self.cache[:, :, 2:5] = x


def from_an_item(self, x, at):
    start = (at[0, 0] % 6).item()
    torch._check(start >= 0)
    torch._check(start + 3 <= 8)
    self.cache[:, :, start : start + 3] = x
    self.cache.narrow(2, start, 1).mul_(2)


def by_layer(self, x, at):
    for layer in range(2):
        self.cache[layer].index_copy_(1, at[layer], x[layer])


def by_layer_and_head(self, x, at):
    self.cache[1, 2][at[0]] = x[0, 0]
    self.cache[0, 1, 4:7] = x[1, 1]


def at_one_position(self, x, at):
    self.cache[:, :, at[0, :1]] = x[:, :, :1]
    self.cache[:, :, -1] = x[:, :, 1]


def through_a_view(self, x, at):
    self.cache.view(6, 8, 4)[:, at[0]] = x.flatten(0, 1)


def through_a_transpose(self, x, at):
    self.cache.transpose(0, 2)[at[0]] = x.transpose(0, 2)


def twice(self, x, at):
    self.cache[:, :, at[0]] = x
    self.cache[:, :, at[1]] = -x


def evicting(self, x, at):
    old = self.cache[:, :, at[0]]
    self.cache[:, :, at[0]] = x
    return old * self.cache[:, :, :3]


def within_itself(self, x, at):
    self.cache[:, :, at[0]] = self.cache[:, :, at[1]] + x


def keeping_the_old_value(self, x, at):
    old = self.cache.clone()
    self.cache[:, :, at[0]] = x
    return old


def meeting_the_old_value(self, x, at):
    old = self.cache.clone()
    self.cache[:, :, at[0]] = x
    return old - self.cache


def beside_a_write_that_is_not_kept(self, x, at):
    other = self.cache.index_copy(2, at[1], -x).sum(3)
    self.cache[:, :, at[0]] = x
    return other


def rolling(self, x, at):
    self.cache.copy_(torch.cat([self.cache[:, :, 3:], x], 2))


def accumulating(self, x, at):
    self.cache.index_add_(2, at[0], x)


IN_PLACE = [by_index, by_sequence, by_scatter, by_slots, by_pages, from_the_end, by_slice, through_a_view]
IN_PLACE += [
    through_a_transpose,
    twice,
    evicting,
    within_itself,
    by_layer,
    by_layer_and_head,
    at_one_position,
    from_an_item,
]
COPYING = [keeping_the_old_value, meeting_the_old_value, beside_a_write_that_is_not_kept, rolling, accumulating]
QUICK = (by_sequence, evicting, meeting_the_old_value)


@pytest.mark.parametrize(
    "write", [each if each in QUICK else pytest.param(each, marks=pytest.mark.slow) for each in IN_PLACE + COPYING]
)
def test_a_write_agrees_with_pytorch_and_stores_only_its_rows(write, tmp_path):
    def step(self, x, at):
        result = write(self, x, at)
        return self.cache + 1 if result is None else (result, self.cache + 1)

    generator = random.Random(0)
    places = [torch.tensor([generator.choices(range(8), k=3) for _ in range(2)]) for _ in range(5)]
    steps = [(*rows(3, seed), at) for seed, at in enumerate([*places, torch.tensor([[5, 5, 5], [1, 2, 1]])])]
    module = Stateful(step, cache=normal(*CACHE, seed=9))
    compiled = compile_module(module, steps[0], tmp_path)
    with tcsched.load(compiled.path, "emulator") as model:
        assert_steps_agree(model, module, steps)
    assert {"copy_state", "commit_state"}.isdisjoint(operators_of(compiled)) == (write in IN_PLACE)


@pytest.mark.parametrize(("first", "width"), [(3, 2), pytest.param(0, 3, marks=pytest.mark.slow)])
def test_rows_may_lie_anywhere_in_a_flat_buffer(first, width, tmp_path):
    def step(self, x, at):
        self.pool[first : first + 6].view(-1, width).index_copy_(0, at, x)
        return self.pool + 1

    steps = [(normal(1, width, seed=at), torch.tensor([at])) for at in (1, 0)]
    module = Stateful(step, pool=normal(10, seed=9))
    with tcsched.load(compile_module(module, steps[0], tmp_path).path, "emulator") as model:
        assert_steps_agree(model, module, steps)


def test_buffers_may_swap_and_only_equal_ones_are_merged(tmp_path):
    def step(self, x):
        old = self.a.clone()
        self.a.copy_(self.b)
        self.b.copy_(old)
        self.unread.copy_(x)
        for counter in (self.one, self.same):
            counter.add_(x)
        self.other.add_(self.one)
        self.later.add_(self.other)
        return old, self.a * self.one + self.same, self.other + 2 * self.later

    zeros = dict.fromkeys(["one", "same", "other", "later", "unread"], torch.zeros(5))
    module, steps = Stateful(step, a=normal(5), b=normal(5, seed=1), **zeros), [(normal(5, seed=n),) for n in range(4)]
    with tcsched.load(compile_module(module, steps[0], tmp_path).path, "emulator") as model:
        assert list(model.state) == ["a", "b", "one", "other", "later"]
        assert_steps_agree(model, module, steps)


def test_a_cache_of_zeros_is_not_stored(tmp_path):
    module = Stateful(lambda self, x: self.cache[:4].add_(x) * 1, cache=torch.zeros(2**21))
    compiled = compile_module(module, [normal(4)], tmp_path)
    assert compiled.path.stat().st_size < 2**20 < compiled.report["memory"]["state"]


def test_buffers_that_share_a_part_of_their_memory_are_refused(tmp_path):
    module = Stateful(lambda self, x: self.whole.add_(x) + self.part.sum(), whole=torch.zeros(4))
    module.register_buffer("part", module.whole[1:])
    program = torch.export.export(module, (normal(4),))
    with pytest.raises(Refused, match="'whole', which shares a part of its memory with 'part'"):
        tcsched.compile(program, "a100", tmp_path / "model.so")


@pytest.mark.parametrize("dtype", [torch.float32, pytest.param(torch.bfloat16, marks=pytest.mark.slow)])
def test_a_cache_that_is_only_read_as_float16_is_kept_so(dtype, tmp_path):
    def step(self, x, at):
        for cache in (self.keys, self.shown):
            cache.index_copy_(0, at, x.to(dtype))
        return (x.to(dtype) @ self.keys.T).float(), (x.to(dtype) @ self.shown.T + self.shown.sum(1)).float()

    module = Stateful(step, **dict.fromkeys(["keys", "shown"], torch.zeros(16, 16, dtype=dtype)))
    module.shown[0] = 1
    steps = [(torch.arange(32.0).view(2, 16) % (n + 2), torch.tensor([n, n + 3])) for n in range(3)]
    with tcsched.load(compile_module(module, steps[0], tmp_path, cast="float16").path, "emulator") as model:
        assert [each.dtype for each in model.state.values()] == ["float16", str(dtype).removeprefix("torch.")]
        assert_steps_agree(model, module, steps)
