"""Barriers, fences, and the instructions by which a warp's lanes act together."""

from tcsched.emulator._ptx.builder import Builder
from tcsched.emulator._ptx.instruction import Decoder, Instruction
from tcsched.emulator._ptx.memory import ORDERS, SCOPES, SHARED
from tcsched.emulator._ptx.syntax import Malformed, integer


def _reduce_at_barrier(b: Builder, i: Instruction) -> None:
    verb = i.need("popc", "and", "or")
    type = i.need("u32" if verb == "popc" else "pred")
    i.expect(3, 4)
    target, number, *threads, vote = i.operands
    yes, no = b.new_row(32), b.new_row(32)
    inputs = [b.read(number, "u32"), b.read(threads[0] if threads else "0", "u32"), b.read(vote, "pred")]
    b.emit("bar.sync", [yes, no], inputs)
    if verb == "popc":
        b.assign(target, type, yes)
    else:
        b.assign(
            target, type, b.compute("eq.u32", 1, no, b.zero) if verb == "and" else b.compute("ne.u32", 1, yes, b.zero)
        )


def _cluster_barrier(b: Builder, i: Instruction) -> None:
    i.take("aligned")
    i.expect(0)
    verb = i.need("arrive", "wait")
    order = (i.take("release", "relaxed") or "release") if verb == "arrive" else (i.take("acquire") or "acquire")
    b.emit(f"barrier.cluster.{verb}").semantics = ORDERS[order]


def _barrier(b: Builder, i: Instruction) -> None:
    if i.name == "barrier" and i.take("cluster"):
        _cluster_barrier(b, i)
        return
    if i.take("warp"):
        i.need("sync")
        b.emit("bar.warp", (), [b.read(i.expect(1)[0], "b32")])
        return
    i.ignore(("cta", "aligned"))
    verb = i.need("sync", "arrive", "red")
    if verb == "red":
        _reduce_at_barrier(b, i)
        return
    number, threads = i.expect(1 if verb == "sync" else 2, 2)
    b.emit(f"bar.{verb}", (), [b.read(number, "u32"), b.read(threads or "0", "u32"), b.zero])


def _fence(b: Builder, i: Instruction) -> None:
    i.expect(0)
    if i.take("proxy"):
        i.need("async")
        b.emit("nothing" if i.take("global", *SHARED) == "global" else "fence.proxy.async")
    elif i.take("mbarrier_init"):
        i.need_all("release", "cluster")
        b.emit("fence.mbarrier_init")
    else:
        i.take("sc", "sync_restrict::shared::cta", "sync_restrict::shared::cluster")
        order, scope = i.take("acq_rel", "acquire", "release") or "acq_rel", i.need("gl", *SCOPES)
        b.emit("fence").semantics = ORDERS[order] | SCOPES["gpu" if scope == "gl" else scope]


def _two_targets(b: Builder, operand: str) -> list[int]:
    value, _, predicate = operand.partition("|")
    return [b.target(value, "b32").row, b.target(predicate, "pred").row]


def _shuffle(b: Builder, i: Instruction) -> None:
    _, mode, type = i.need("sync"), i.need("up", "down", "bfly", "idx"), i.need("b32")
    target, *operands = i.expect(5)
    b.emit(f"shfl.{mode}", _two_targets(b, target), [b.read(operand, type) for operand in operands])


def _elect(b: Builder, i: Instruction) -> None:
    i.need("sync")
    target, members = i.expect(2)
    b.emit("elect", _two_targets(b, target), [b.read(members, "b32")])


def _vote(b: Builder, i: Instruction) -> None:
    _, mode = i.need("sync"), i.need("ballot", "all", "any", "uni")
    type = i.need("b32" if mode == "ballot" else "pred")
    target, operand, members = i.expect(3)
    vote, mask = b.read(operand, "pred"), b.read(members, "b32")

    def nobody(votes: int) -> int:
        return b.compute("eq.u32", 1, b.compute("ballot", 32, votes, mask), b.zero)

    if mode == "ballot":
        result = b.compute("ballot", 32, vote, mask)
    elif mode == "any":
        result = b.negate(nobody(vote))
    else:
        result = nobody(b.negate(vote))
    b.assign(target, type, b.compute("or.pred", 1, result, nobody(vote)) if mode == "uni" else result)


def _reduce_in_warp(b: Builder, i: Instruction) -> None:
    _, verb = i.need("sync"), i.need("add", "min", "max", "and", "or", "xor")
    type = i.need("u32", "s32") if verb in ("add", "min", "max") else i.need("b32")
    target, value, members = i.expect(3)
    b.assign(target, type, b.compute(f"redux.{verb}.{type}", 32, b.read(value, type), b.read(members, "b32")))


def _active_mask(b: Builder, i: Instruction) -> None:
    b.emit("activemask", [b.target(i.expect(1)[0], i.need("b32")).row])


def _set_register_budget(b: Builder, i: Instruction) -> None:
    i.need("inc", "dec")
    i.need_all("sync", "aligned", "u32")
    count = integer(i.expect(1)[0])
    if count not in range(24, 257, 8):
        raise Malformed("the register count must be a multiple of 8 from 24 to 256")
    b.emit("setmaxnreg", options=[count])


def _trap(b: Builder, i: Instruction) -> None:
    i.expect(0)
    b.emit("trap")


def _sleep(b: Builder, i: Instruction) -> None:
    b.emit("nothing", (), [b.read(i.expect(1)[0], i.need("u32"))])


def _order_grids(b: Builder, i: Instruction) -> None:
    i.expect(0)
    b.emit(f"griddepcontrol.{i.need('wait', 'launch_dependents')}")


DECODERS: dict[str, Decoder] = {
    "bar": _barrier,
    "barrier": _barrier,
    "fence": _fence,
    "membar": _fence,
    "shfl": _shuffle,
    "elect": _elect,
    "vote": _vote,
    "redux": _reduce_in_warp,
    "activemask": _active_mask,
    "setmaxnreg": _set_register_budget,
    "trap": _trap,
    "nanosleep": _sleep,
    "griddepcontrol": _order_grids,
}
