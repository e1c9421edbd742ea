"""cp.async in all its forms, and the mbarriers that they signal."""

from tcsched.emulator._ptx.builder import Builder
from tcsched.emulator._ptx.instruction import Decoder, Instruction, elements
from tcsched.emulator._ptx.memory import ORDERS, PREFETCH_HINTS, SHARED, drop_cache_policy, take_space
from tcsched.emulator._ptx.program import Address, Semantics, Space
from tcsched.emulator._ptx.syntax import Malformed, integer, literal


def group_operation(b: Builder, i: Instruction, prefix: str, *options: int) -> bool:
    """Decodes a commit_group or a wait_group, if this is one."""
    verb = i.take("commit_group", "wait_group")
    if verb:
        counts = [literal(count, "u32") for count in i.expect(int(verb == "wait_group"))]
        b.emit(f"{prefix}.{verb}", options=[*counts, *options])
    return bool(verb)


def _thread_copy(b: Builder, i: Instruction) -> None:
    sizes = (16,) if i.need("ca", "cg") == "cg" else (4, 8, 16)
    i.need(*SHARED[:2])
    i.need("global")
    i.ignore(PREFETCH_HINTS)
    drop_cache_policy(b, i)
    target, source, size, limit = i.expect(3, 4)
    if integer(size) not in sizes:
        raise Malformed(f"this cp.async copies {' or '.join(map(str, sizes))} bytes")
    register = b.register(limit.lstrip("!"))
    if register and register.bits == 1:  # ignore-src
        wanted = b.compute("selp.u32", 32, b.zero, b.read(size, "u32"), b.read(limit, "pred"))
    else:
        wanted = b.read(limit or size, "u32")
    addresses = [b.address(target, Space.SHARED), b.address(source, Space.GLOBAL)]
    b.emit("cp.async", (), [wanted], addresses, [integer(size)])


def _tensor_operand(b: Builder, operand: str, rank: int) -> tuple[Address, list[int]]:
    """Reads [map, {coordinates}]."""
    tensor_map, _, coordinates = operand[:-1].partition(",")
    return b.address(tensor_map + "]", Space.GENERIC), [b.read(value, "s32") for value in elements(coordinates, rank)]


def _prefetch_box(b: Builder, i: Instruction) -> None:
    """There is no L2 here, so all that is left to do is to check the tensor map."""
    i.need_all("tensor", "L2", "global")
    rank = int(i.need("1d", "2d", "3d", "4d", "5d")[0])
    i.take("tile")
    drop_cache_policy(b, i)
    b.emit("prefetch.tensormap", addresses=[_tensor_operand(b, i.expect(1)[0], rank)[0]])


def _bulk_copy(b: Builder, i: Instruction) -> None:
    if group_operation(b, i, "bulk", "wait_group" in i.modifiers and bool(i.take("read"))):
        return
    if i.take("prefetch"):
        _prefetch_box(b, i)
        return
    rank = int(i.need("1d", "2d", "3d", "4d", "5d")[0]) if i.take("tensor") else 0
    if rank:
        i.take("tile")
    target_space = i.need("global", *SHARED)
    stores, to_any_block = target_space == "global", target_space == "shared::cluster"
    i.need(*(SHARED[:2] if stores else ["global"]))
    i.need("bulk_group" if stores else "mbarrier::complete_tx::bytes")
    drop_cache_policy(b, i)
    multicasts = to_any_block and bool(i.take("multicast::cluster"))
    in_pairs = bool(rank) and not stores and i.take("cta_group::1", "cta_group::2") == "cta_group::2"
    operands = i.expect(2 + (not rank) + (not stores) + multicasts)
    mask = b.read(operands.pop(), "b16") if multicasts else b.zero
    near, far = operands[1::-1] if stores else operands[:2]
    if rank:
        far_address, inputs = _tensor_operand(b, far, rank)
    else:
        far_address, inputs = b.address(far, Space.GLOBAL), [b.read(operands[2], "u32")]
    addresses = [b.address(near, Space.SHARED_CLUSTER if to_any_block else Space.SHARED), far_address]
    kind = "tensor" if rank else "bulk"
    if stores:
        b.emit(f"{kind}.store", (), [*inputs, mask], addresses).semantics = Semantics.IN_BULK_GROUP
    else:
        addresses.append(b.address(operands[-1], Space.SHARED_CLUSTER))
        b.emit(f"{kind}.load", (), [*inputs, mask], addresses, [multicasts, in_pairs])


def _copy(b: Builder, i: Instruction) -> None:
    i.need("async")
    if i.take("bulk"):
        _bulk_copy(b, i)
    elif i.take("mbarrier"):
        i.need_all("arrive", "b64")
        address = b.address(i.expect(1)[0], take_space(i, *SHARED))
        b.emit("cp.async.mbarrier.arrive", addresses=[address], options=[not i.take("noinc")])
    elif i.take("wait_all"):
        i.expect(0)
        b.emit("cp.async.commit_group")
        b.emit("cp.async.wait_group", options=[0])
    elif not group_operation(b, i, "cp.async"):
        _thread_copy(b, i)


def _mbarrier(b: Builder, i: Instruction) -> None:
    verb = i.need("init", "inval", "arrive", "expect_tx", "test_wait", "try_wait")
    i.need("b64")
    i.take("cta", "cluster")
    space = take_space(i, *(SHARED if verb in ("arrive", "expect_tx") else SHARED[:2]))
    order = "release" if verb == "arrive" else "acquire"
    semantics = ORDERS[i.take(order, "relaxed") or order]
    if verb == "arrive":
        expects = i.take("expect_tx")
        state, address, count = i.expect(3 if expects else 2, 3)
        inputs = [b.constant(1), b.read(count, "u32")] if expects else [b.read(count or "1", "u32"), b.zero]
        op = b.emit("mbarrier.arrive", [b.target(state, "b64").row], inputs, [b.address(address, space)])
        op.semantics = semantics
    elif verb.endswith("wait"):
        done, address, phase, _time_limit = i.expect(3, 4)
        name, type = ("mbarrier.wait.parity", "u32") if i.take("parity") else ("mbarrier.wait", "b64")
        op = b.emit(name, [b.target(done, "pred").row], [b.read(phase, type)], [b.address(address, space)])
        op.semantics = semantics
    else:
        address, *counts = i.expect(1 if verb == "inval" else 2)
        b.emit(f"mbarrier.{verb}", (), [b.read(count, "u32") for count in counts], [b.address(address, space)])


DECODERS: dict[str, Decoder] = {"cp": _copy, "mbarrier": _mbarrier}
