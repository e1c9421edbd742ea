"""Tensor memory and tcgen05.mma, in hand-written PTX. The layouts and rules are the PTX ISA's."""

import numpy as np
import pytest

from tcsched._base.errors import Refused
from tcsched.emulator import KernelFault, launch
from tests.emulator.support import kernel, per_thread, registers, small_integers, wait_for

BEFORE, AFTER = "tcgen05.fence::before_thread_sync;", "tcgen05.fence::after_thread_sync;"
WAIT_LD, WAIT_ST = "tcgen05.wait::ld.sync.aligned;", "tcgen05.wait::st.sync.aligned;"
COMMIT = "@%first tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64 [%s+8];"
FREE = "@%p1 tcgen05.dealloc.cta_group::1.sync.aligned.b32 %r190, 64;"
A_AT, B_AT, N = 1024, 1024 + 4096, 32


def allocate(columns=64):
    return f"@%p1 tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32 [%s], {columns};"


def with_tensor_memory(body, pointers=2):
    """%r190 is the address of 64 columns, %r191 that of this warp's lanes, and %p1 holds in the first warp."""
    text = f"""setp.lt.u32 %p1, %t, 32; {allocate()}
@%first mbarrier.init.shared.b64 [%s+8], 1;
bar.sync 0; ld.shared.b32 %r190, [%s]; and.b32 %r191, %t, 96; shl.b32 %r191, %r191, 16; add.u32 %r191, %r191, %r190;
{body}
{BEFORE} bar.sync 1; {AFTER} {FREE}"""
    return kernel(text, pointers).replace("sm_90a", "sm_100a")


def run(ptx, *args):
    return launch(ptx, grid=1, block=128, args=args, shared_bytes=8192)


def instruction_descriptor(*, m=128, n=N, d=1, a=0, b=0, transposed=(False, False), extra=0):
    return d << 4 | a << 7 | b << 10 | transposed[0] << 15 | transposed[1] << 16 | n >> 3 << 17 | m >> 4 << 24 | extra


def descriptor(register, at, leading, stride, high=1 << 46):
    constant = at >> 4 | leading >> 4 << 16 | stride >> 4 << 32 | high
    return f"shr.u32 %r192, %s, 4; cvt.u64.u32 {register}, %r192; add.u64 {register}, {register}, {constant};"


def core_matrices(operand, transposed):
    """The bytes of an operand with no swizzle, as 8 × 16-byte core matrices, and its leading and stride offsets."""
    rows, depth = operand.shape
    wide = 16 // operand.itemsize
    if transposed:
        return operand.reshape(rows // wide, wide, depth // 8, 8).transpose(0, 2, 3, 1).tobytes(), 128, depth * 16
    return operand.reshape(rows // 8, 8, 2, wide).transpose(0, 2, 1, 3).tobytes(), 128, 256


def matmul_kernel(a, b, /, kind="f16", transposed=(False, False), **fields):
    """Computes 2 × a × bᵀ. Returns the PTX and what it copies into shared memory."""
    image = np.zeros(128 * 48, np.uint8)
    descriptors = ""
    for register, at, operand, flag in zip(("%d1", "%d2"), (A_AT, B_AT), (a, b), transposed, strict=True):
        data, leading, stride = core_matrices(operand, flag)
        image[at - A_AT :][: len(data)] = np.frombuffer(data, np.uint8)
        descriptors += descriptor(register, at, leading, stride)
    bits = instruction_descriptor(m=len(a), transposed=transposed, **fields)
    mma = f"@%first tcgen05.mma.cta_group::1.kind::{kind} [%r190], %d1, %d2, {bits}"
    copies = " ".join(f"st.shared.v4.b32 [%r193+{A_AT + 4 * n}], {registers(n, 4)};" for n in (0, 4, 8))
    body = f"""{per_thread("ld", "%a0", 0, 12)} mad.lo.u32 %r193, %t, 48, %s; {copies}
fence.proxy.async; bar.sync 0; {descriptors}
{mma}, 0;
{mma}, 1;
{COMMIT} {wait_for("%s+8")}
{AFTER} tcgen05.ld.sync.aligned.32x32b.x32.b32 {registers(0, N)}, [%r191]; {WAIT_LD}
{per_thread("st", "%a1", 0, N)}"""
    return with_tensor_memory(body), image


@pytest.mark.parametrize("rows", [64, 128])
@pytest.mark.parametrize("transposed", [(False, False), (True, False), (False, True)])
@pytest.mark.parametrize(
    ("types", "kind", "fields"),
    [
        (("float16", "float16", "float32"), "f16", {}),
        (("float16", "float16", "float16"), "f16", {"d": 0}),
        (("int8", "int8", "int32"), "i8", {"d": 2, "a": 1, "b": 1}),
        (("uint8", "int8", "int32"), "i8", {"d": 2, "a": 0, "b": 1}),
    ],
)
def test_an_mma_matches_numpy(types, kind, fields, transposed, rows):
    depth = 32 // np.dtype(types[0]).itemsize
    a, b = small_integers((rows, depth), types[1]).view(types[0]), small_integers((N, depth), types[1])
    ptx, image = matmul_kernel(a, b, kind, transposed, **fields)
    out = np.zeros((128, N), np.uint32)
    counters = run(ptx, image, out)
    # 64 rows take the first 16 of each warp's 32 lanes, and a float16 takes a word's low half.
    words = out.reshape(4, 32, N)[:, : rows // 4].reshape(rows, N)
    found = words.astype(np.uint16).view(np.float16) if types[2] == "float16" else words.view(types[2])
    np.testing.assert_array_equal(found, 2 * a.astype(float) @ b.T)
    assert (counters.macs, counters.instructions["tensor"]) == (2 * rows * N * depth, 2)


# For each shape at .x2: the lanes and columns of thread 5's registers, read from the PTX ISA's figures.
FRAGMENTS = {
    "32x32b": [(5, 0), (5, 1)],
    "16x64b": [(9, 0), (9, 2)],
    "16x128b": [(1, 1), (9, 1), (1, 5), (9, 5)],
    "16x256b": [(1, 2), (1, 3), (9, 2), (9, 3), (1, 10), (1, 11), (9, 10), (9, 11)],
}
NUMBERED = np.arange(128 * 16, dtype=np.uint32).reshape(128, 16)
STORE = f"{per_thread('ld', '%a0', 0, 16)} tcgen05.st.sync.aligned.32x32b.x16.b32 [%r191], {registers(0, 16)};"


def loaded(instruction, count, operands=""):
    load = f"tcgen05.ld.sync.aligned.{instruction}.b32 {registers(20, count)}, [%r191]{operands};"
    out = np.zeros((128, count), np.uint32)
    run(with_tensor_memory(f"{STORE} {WAIT_ST} {load} {WAIT_LD} {per_thread('st', '%a1', 20, count)}"), NUMBERED, out)
    return out


@pytest.mark.parametrize("shape", FRAGMENTS)
def test_each_shape_of_load_gives_a_thread_its_own_words(shape):
    out = loaded(f"{shape}.x2", len(FRAGMENTS[shape]))
    assert out[64 + 5].tolist() == [NUMBERED[64 + lane, column] for lane, column in FRAGMENTS[shape]]
    assert len(np.unique(out)) == out.size


def test_a_load_in_two_halves_and_a_packing_load():
    halves = loaded("16x32bx2.x2", 2, ", 8")
    np.testing.assert_array_equal(halves[32:64], np.concatenate([NUMBERED[32:48, :2], NUMBERED[32:48, 8:10]]))
    np.testing.assert_array_equal(loaded("32x32b.x8.pack::16b", 8).view(np.uint16), NUMBERED)


PLAIN = instruction_descriptor()
SECOND_MMA = f"%d2, {PLAIN}, 1;"
OVERWRITE = "st.shared.b32 [%r193+1024], 12345;"
BROKEN = {
    "a load before the wait": (wait_for("%s+8"), "bar.sync 0;", "race", "without having waited for the MMA"),
    "a commit by another thread": (COMMIT, "setp.eq.u32 %p2, %t, 1;" + COMMIT.replace("first", "p2"), "race", "MMA"),
    "an MMA after the commit": (
        COMMIT,
        f"{COMMIT} @%first tcgen05.mma.cta_group::1.kind::f16 [%r190], %d1, {SECOND_MMA}",
        "race",
        "MMA",
    ),
    "no commit": (COMMIT, "", "deadlock", "no thread can go on"),
    "an operand overwritten": (COMMIT, f"{COMMIT} bar.sync 0; {OVERWRITE}", "race", "tcgen05.mma may still be reading"),
    "no proxy fence": ("fence.proxy.async;", "", "missing fence", "fence.proxy.async"),
    "no fence after the wait": (f"{AFTER} tcgen05.ld", "tcgen05.ld", "missing fence", "after_thread_sync"),
    "no fence before the barrier": (BEFORE, "", "missing fence", "before_thread_sync"),
    "no wait for the load": (WAIT_LD, "", "race", "before the tcgen05.wait"),
    "freed too soon": ("bar.sync 1;", "", "out of bounds", "not allocated"),
    "never freed": (FREE, "", "leak", "no tcgen05.dealloc"),
    "half freed": ("%r190, 64;", "%r190, 32;", "bad operand", "not an allocation"),
    "another warp's lanes": ("[%r191]", "[%r190]", "out of bounds", "can reach only"),
    "columns of no allocation": ("[%r191]", "[%r191+-8]", "out of bounds", "not allocated"),
    "an MMA past the allocation": ("[%r190]", "[%r190+48]", "out of bounds", "not allocated"),
    "an address taken for 0": ("ld.shared.b32 %r190, [%s];", "mov.b32 %r190, 0;", "out of bounds", "not allocated"),
    "adding to nothing": (f"{PLAIN}, 0;", f"{PLAIN}, 1;", "unwritten tensor memory", "nothing has written"),
    "loading nothing": ("[%r191]", "[%r191+32]", "unwritten tensor memory", "nothing has written"),
    "MMAs of two shapes": (SECOND_MMA, f"%d2, {instruction_descriptor(n=16)}, 1;", "race", "MMA"),
    "48 columns": (allocate(), allocate(48), "bad operand", "powers of two"),
    "a growing allocation": (allocate(), allocate(32) + allocate(), "bad operand", "may not grow"),
    "no room": (allocate(), allocate(512) + allocate(), "deadlock", "no thread can go on"),
    "no permit": (
        allocate(),
        "tcgen05.relinquish_alloc_permit.cta_group::1.sync.aligned;" + allocate(),
        "bad operand",
        "gave up",
    ),
    "one lane allocates": (allocate(), allocate().replace("p1", "first"), "deadlock", "no thread can go on"),
    "M of 96": (f"{PLAIN}", f"{instruction_descriptor(m=96)}", "bad operand", "an M other than"),
    "integers under kind::f16": (f"{PLAIN}", f"{instruction_descriptor(d=2)}", "bad operand", "types"),
    "a reserved bit": (f"{PLAIN}", f"{instruction_descriptor(extra=1 << 6)}", "bad operand", "reserved"),
    "Hopper's descriptor": (
        descriptor("%d1", A_AT, 128, 256),
        descriptor("%d1", A_AT, 128, 256, 0),
        "bad operand",
        "bits 46",
    ),
}


def plain_matmul():
    return matmul_kernel(small_integers((128, 16), "float16"), small_integers((N, 16), "float16"))


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_rule_is_a_fault(name):
    right, wrong, kind, words = BROKEN[name]
    ptx, image = plain_matmul()
    assert right in ptx
    with pytest.raises(KernelFault, match=words) as caught:
        run(ptx.replace(right, wrong), image, np.zeros((128, N), np.uint32))
    assert caught.value.kind == kind


def test_a_store_must_be_waited_for_before_its_columns_are_loaded():
    load = "tcgen05.ld.sync.aligned.32x32b.x1.b32 {%r0}, [%r191];"
    with pytest.raises(KernelFault, match=r"before the tcgen05\.wait"):
        run(with_tensor_memory(f"{STORE} {WAIT_LD} {load} {WAIT_LD} {WAIT_ST}", 1), NUMBERED)


def test_the_a_of_an_mma_in_flight_may_be_overwritten_by_the_next_mma_alone():
    a, b = small_integers((128, 16), "float16"), small_integers((N, 16), "float16")
    ptx, image = matmul_kernel(a, b)
    mma = "@%first tcgen05.mma.cta_group::1.kind::f16"
    store = f"tcgen05.st.sync.aligned.32x32b.x8.b32 [%r191], {registers(0, 8)}; {WAIT_ST}"
    reading = f"{store} {BEFORE} bar.sync 0; {AFTER} add.u32 %r194, %r190, 32; {mma} [%r194], [%r190], %d2, {PLAIN}, 0;"
    out = np.zeros((128, N), np.float32)
    run(ptx.replace(mma, f"{reading} {mma}", 1), image, out)
    np.testing.assert_array_equal(out, 2 * a.astype(float) @ b.T)
    with pytest.raises(KernelFault, match="without having waited for the MMA"):
        run(ptx.replace(mma, f"{reading} bar.sync 0; {store} {mma}", 1), image, out)


def test_a_kernel_with_no_tcgen05_fences_is_still_held_to_its_waits():
    ptx, image = plain_matmul()
    bare, out = ptx.replace(BEFORE, "").replace(AFTER, ""), np.zeros((128, N), np.uint32)
    run(bare, image, out)
    with pytest.raises(KernelFault, match=r"before the tcgen05\.wait"):
        run(bare.replace(WAIT_LD, ""), image, out)


@pytest.mark.parametrize(
    ("right", "other"), [("mma.cta_group::1", "mma.cta_group::2"), ("kind::f16", "kind::tf32"), ("x32.b32", "x16.b32")]
)
def test_other_forms_are_refused_before_the_launch(right, other):
    ptx, image = plain_matmul()
    with pytest.raises(Refused, match="tcgen05"):
        run(ptx.replace(right, other), image, np.zeros((128, N), np.uint32))
