"""Loads, stores, atomics and address conversion."""

from tcsched.emulator._ptx.builder import Builder
from tcsched.emulator._ptx.instruction import Decoder, Instruction, elements
from tcsched.emulator._ptx.program import Address, Semantics, Space
from tcsched.emulator._ptx.syntax import BITS, Malformed

SHARED = ("shared", "shared::cta", "shared::cluster")
SCOPES = {"cta": Semantics.BLOCK, "cluster": Semantics.CLUSTER, "gpu": Semantics.GPU, "sys": Semantics.GPU}
ORDERS = {
    "relaxed": Semantics.WEAK,
    "acquire": Semantics.ACQUIRES,
    "release": Semantics.RELEASES,
    "acq_rel": Semantics.ACQUIRES | Semantics.RELEASES,
}
PREFETCH_HINTS = ("L2::64B", "L2::128B", "L2::256B")

_SPACES = {
    "": Space.GENERIC,
    **dict.fromkeys(("global", "const"), Space.GLOBAL),
    **dict.fromkeys(("shared", "shared::cta"), Space.SHARED),
    "shared::cluster": Space.SHARED_CLUSTER,
    "local": Space.LOCAL,
    **dict.fromkeys(("param", "param::entry", "param::func"), Space.PARAM),
}
_CACHE_HINTS = {
    *("weak", "ca", "cg", "cs", "lu", "cv", "wb", "wt", "L1::no_allocate", *PREFETCH_HINTS),
    *(f"{level}::evict_{when}" for level in ("L1", "L2") for when in ("normal", "unchanged", "first", "last")),
}
_MOVED = [type for type in BITS if type in ("f32", "f64") or (type[1:].isdigit() and type != "f16")]
_ATOMIC_TYPES = {
    "add": ("u32", "s32", "u64", "s64", "f32", "f64"),
    **dict.fromkeys(("min", "max"), ("u32", "s32", "u64", "s64")),
    **dict.fromkeys(("and", "or", "xor", "exch", "cas"), ("b32", "b64")),
    **dict.fromkeys(("inc", "dec"), ("u32",)),
}


def take_space(i: Instruction, *choices: str) -> Space:
    return _SPACES[i.take(*(choices or filter(None, _SPACES)))]


def drop_cache_policy(b: Builder, i: Instruction) -> None:
    if i.take("L2::cache_hint"):
        b.read(i.operands.pop() if i.operands else "", "b64")


def _access(b: Builder, i: Instruction, address_at: int) -> tuple[str, list[str], Address, Semantics]:
    """The type, the values and the address of a load or a store, and its semantics."""
    i.ignore(_CACHE_HINTS)
    drop_cache_policy(b, i)
    if order := i.take("relaxed", "acquire" if i.name == "ld" else "release"):
        semantics = ORDERS[order] | SCOPES[i.need(*SCOPES)]
    elif i.take("volatile"):
        semantics = Semantics.GPU
    else:
        semantics = Semantics.NON_COHERENT if i.name == "ld" and i.take("nc") else Semantics.WEAK
    space, count, type = take_space(i), int(i.take("v2", "v4", "v8")[1:] or 1), i.need(*_MOVED)
    if count * BITS[type] > (256 if space <= Space.GLOBAL else 128):
        raise Malformed("the vector is too wide")
    operands = i.expect(2)
    return type, elements(operands[1 - address_at], count), b.address(operands[address_at], space), semantics


def _in_pieces(rows: list[int], size: int, address: Address) -> list[tuple[list[int], Address]]:
    """The core moves 16 bytes for each lane at most, and sm_100 has accesses of 32."""
    step = 16 // size
    pieces = [
        (rows[first : first + step], address._replace(offset=(address.offset + first * size) % 2**64))
        for first in range(0, len(rows), step)
    ]
    return sorted(pieces, key=lambda piece: address.row in piece[0])  # a load may overwrite its own address


def _load(b: Builder, i: Instruction) -> None:
    type, targets, address, semantics = _access(b, i, 1)
    bits, size = BITS[type], BITS[type] // 8
    registers = [b.target(target, type, or_wider=True) for target in targets]
    # Each warp gets a row for each parameter that is read at a fixed offset, which spares the checks on every read.
    fixed = address.space == Space.PARAM and address.row == b.zero and address.offset % size == 0
    fixed = fixed and address.offset + size * len(targets) <= b.program.param_bytes
    direct = not fixed and all(r.bits == bits or (r.bits <= 32 and type[0] != "s") for r in registers)
    rows = [register.row if direct else b.new_row(bits) for register in registers]
    if fixed:
        b.program.param_registers += [(row, address.offset + n * size, size) for n, row in enumerate(rows)]
    else:
        for part, at in _in_pieces(rows, size, address):
            b.emit(f"ld.{bits}", part, (), [at]).semantics = semantics
    for target, row in [] if direct else zip(targets, rows, strict=True):
        b.assign(target, type, b.compute(f"cvt.s32.{type}", 32, row) if type in ("s8", "s16") else row, or_wider=True)


def _store_async(b: Builder, i: Instruction) -> None:
    i.ignore(("weak", "cluster"))
    i.need("mbarrier::complete_tx::bytes")
    space, count = take_space(i, "shared::cluster"), int(i.take("v2", "v4")[1:] or 1)
    type = i.need(*(type for type in _MOVED if 32 <= BITS[type] <= 128 // count))
    target, values, barrier = i.expect(3)
    rows = [b.read(value, type) for value in elements(values, count)]
    b.emit(f"st.async.{BITS[type]}", (), rows, [b.address(target, space), b.address(barrier, space)])


def _store(b: Builder, i: Instruction) -> None:
    if i.take("async"):
        _store_async(b, i)
        return
    type, values, address, semantics = _access(b, i, 0)
    for part, at in _in_pieces([b.read(value, type, or_wider=True) for value in values], BITS[type] // 8, address):
        b.emit(f"st.{BITS[type]}", (), part, [at]).semantics = semantics


def _atomic(b: Builder, i: Instruction) -> None:
    semantics = Semantics.ATOMIC | ORDERS[i.take(*ORDERS) or "relaxed"] | SCOPES[i.take(*SCOPES) or "gpu"]
    drop_cache_policy(b, i)
    space, verb = take_space(i, "global", *SHARED), i.need(*_ATOMIC_TYPES)
    type = i.need(*_ATOMIC_TYPES[verb])
    if i.name == "red":
        i.operands.insert(0, "_")
    target, address, *values = i.expect(4 if verb == "cas" else 3)
    inputs = [b.read(values[0], type), b.read(values[-1], type)]
    op = b.emit(f"atom.{verb}.{type}", [b.target(target, type).row], inputs, [b.address(address, space)])
    op.semantics = semantics | Semantics.COMPARES if verb == "cas" else semantics


def _convert_address(b: Builder, i: Instruction) -> None:
    from_generic, space, type = i.take("to"), _SPACES[i.need(*filter(None, _SPACES))], i.need("u64")
    target, address = i.expect(2)
    shift = b.constant(-space.window if from_generic else space.window, 64)
    b.assign(target, type, b.compute("add.u64", 64, b.read(address, type), shift))


def _move_matrices(b: Builder, i: Instruction) -> None:
    i.need_all("sync", "aligned", "m8n8", "b16")
    count, options, space = int(i.need("x1", "x2", "x4")[1]), [bool(i.take("trans"))], take_space(i, *SHARED[:2])
    first, second = i.expect(2)
    if i.name == "ldmatrix":
        rows = [b.target(register, "b32").row for register in elements(first, count)]
        b.emit(i.name, rows, (), [b.address(second, space)], options)
    else:
        rows = [b.read(register, "b32") for register in elements(second, count)]
        b.emit(i.name, (), rows, [b.address(first, space)], options)


def _prefetch(b: Builder, i: Instruction) -> None:
    address = b.address(i.expect(1)[0], take_space(i))
    what = i.need("tensormap", "L1", "L2", "L2::evict_last", "L2::evict_normal")
    b.emit("prefetch.tensormap" if what == "tensormap" else "nothing", addresses=[address])


def _create_cache_policy(b: Builder, i: Instruction) -> None:
    i.need("fractional")
    i.ignore(_CACHE_HINTS)
    b.assign(i.expect(1, 2)[0], i.need("b64"), b.constant(0, 64))


DECODERS: dict[str, Decoder] = {
    "ld": _load,
    "st": _store,
    "atom": _atomic,
    "red": _atomic,
    "cvta": _convert_address,
    "ldmatrix": _move_matrices,
    "stmatrix": _move_matrices,
    "prefetch": _prefetch,
    "createpolicy": _create_cache_policy,
}
