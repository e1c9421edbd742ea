"""wmma, mma.sync and wgmma, with each thread's share worked out from the PTX ISA's formulas."""

import itertools

import numpy as np
import pytest

from tcsched.emulator import launch
from tests.emulator.support import kernel, per_thread, registers, small_integers

DTYPES = {"f16": "float16", "f32": "float32", "s8": "int8", "s32": "int32"}
TYPES = [("f16", "f32"), ("f16", "f16"), ("s8", "s32")]
GROUP, IN_GROUP = np.arange(32)[:, None] // 4, np.arange(32)[:, None] % 4


def operand_fragment(matrix):
    """A [rows, k] operand as [lane][element]."""
    rows, k = matrix.shape
    packed = 4 // matrix.itemsize
    register, within = np.divmod(np.arange(rows * k // 32), packed)
    along, down = np.divmod(register, rows // 8)
    return np.ascontiguousarray(matrix[GROUP + 8 * down, (4 * along + IN_GROUP) * packed + within])


def accumulator_fragment(matrix):
    rows, columns = matrix.shape
    i = np.arange(rows * columns // 32)
    return np.ascontiguousarray(matrix[GROUP + i // 2 % (rows // 8) * 8, i // (rows // 4) * 8 + 2 * IN_GROUP + i % 2])


def words(fragment):
    return fragment[0].nbytes // 4


@pytest.mark.parametrize(
    ("operand", "result", "m", "k"),
    [("f16", result, 16, k) for result in ("f16", "f32") for k in (8, 16)]
    + [("s8", "s32", m, k) for m, k in ((8, 16), (16, 16), (16, 32))],
)
def test_mma(operand, result, m, k):
    a, b = small_integers((m, k), DTYPES[operand]), small_integers((8, k), DTYPES[operand], 1)
    c = small_integers((m, 8), DTYPES[result])
    args = [operand_fragment(a), operand_fragment(b), accumulator_fragment(c)]
    x, y, z = (registers(10 * n, words(arg)) for n, arg in enumerate(args))
    body = "".join(per_thread("ld", f"%a{n}", 10 * n, words(arg)) for n, arg in enumerate(args))
    body += f"mma.sync.aligned.m{m}n8k{k}.row.col.{result}.{operand}.{operand}.{result} {z}, {x}, {y}, {z};"
    counters = launch(kernel(body + per_thread("st", "%a2", 20, words(args[2])), 3), grid=1, block=32, args=args)
    np.testing.assert_array_equal(args[2], accumulator_fragment(a.astype(int) @ b.T + c))
    assert counters.macs == m * 8 * k


@pytest.mark.parametrize(("operand", "result"), TYPES)
@pytest.mark.parametrize(("m", "n"), [(16, 16), (32, 8), (8, 32)])
def test_wmma_in_every_layout(operand, result, m, n):
    shapes = {"a": (m, 16), "b": (16, n), "c": (m, n), "d": (m, n)}
    types = {"a": operand, "b": operand, "c": result, "d": result}
    counts = {name: wmma_words(shapes[name], types[name], name) for name in shapes}
    fragment = {name: registers(10 * index, counts[name]) for index, name in enumerate(shapes)}
    for layouts in itertools.product(["row", "col"], repeat=4):
        stored = {name: small_integers((32, 48), DTYPES[types[name]], ord(name)) for name in shapes}
        views, forms = {}, {}
        for name, layout in zip(shapes, layouts, strict=True):
            views[name] = (stored[name].T if layout == "col" else stored[name])[tuple(map(slice, shapes[name]))]
            forms[name] = f"{name}.sync.aligned.{layout}.m{m}n{n}k16.{types[name]}"
        body = "".join(f"wmma.load.{forms[name]} {fragment[name]}, [%a{i}], 48;" for i, name in enumerate("abc"))
        suffix = f"{result}.{result}" if operand == "f16" else "s32.s8.s8.s32"
        operands = ", ".join(fragment[name] for name in "dabc")
        body += f"wmma.mma.sync.aligned.{layouts[0]}.{layouts[1]}.m{m}n{n}k16.{suffix} {operands};"
        body += f"wmma.store.{forms['d']} [%a3], {fragment['d']}, 48;"
        launch(kernel(body, 4), grid=1, block=32, args=list(stored.values()))
        np.testing.assert_array_equal(views["d"], views["a"].astype(int) @ views["b"] + views["c"], str(layouts))


def wmma_words(shape, type, matrix):
    return 8 if type == "f16" and matrix in "ab" else np.prod(shape) * np.dtype(DTYPES[type]).itemsize // 128


@pytest.mark.parametrize("count", [1, 2, 4])
@pytest.mark.parametrize("trans", ["", ".trans"])
def test_ldmatrix_and_stmatrix(count, trans):
    matrices = np.arange(256, dtype=np.uint16).reshape(4, 8, 8)
    fragments, back = np.zeros((32, count, 2), np.uint16), np.zeros_like(matrices)
    form, held = f"sync.aligned.m8n8.x{count}{trans}.shared.b16", registers(10, count)
    body = f"""
        {per_thread("ld", "%a0", 0, 4)} mad.lo.u32 %s, %t, 16, %s; st.shared.v4.b32 [%s], {registers(0, 4)};
        st.shared.v4.b32 [%s+512], {{0, 0, 0, 0}}; bar.warp.sync -1;
        ldmatrix.{form} {held}, [%s]; {per_thread("st", "%a1", 10, count)}
        stmatrix.{form} [%s+512], {held}; bar.warp.sync -1;
        ld.shared.v4.b32 {registers(0, 4)}, [%s+512]; {per_thread("st", "%a2", 0, 4)}"""
    launch(kernel(body, 3), grid=1, block=32, args=[matrices, fragments, back], shared_bytes=1024)
    for index in range(count):
        expected = operand_fragment(matrices[index].T if trans else matrices[index])
        np.testing.assert_array_equal(fragments[:, index], expected)
    np.testing.assert_array_equal(back[:count], matrices[:count])


def place_operand(memory, matrix, start, swizzle, mn_major):
    """Lays a [mn, k] operand out in the ISA's canonical layout, and returns its descriptor."""
    mn, k = np.indices(matrix.shape)
    size, span = matrix.itemsize, swizzle or 16
    leading, stride = (2048, 1024) if mn_major and swizzle else (128, 1024 if swizzle else 256)
    if not mn_major:
        offset = mn // 8 * stride + mn % 8 * span + k * size % span + k * size // span * leading
    else:
        across, down = (leading, stride) if swizzle else (stride, leading)
        offset = mn * size // span * across + mn * size % span + k % 8 * span + k // 8 * down
    offset ^= (offset // 128 % (span // 16)) * 16
    memory.view(matrix.dtype)[(start + offset) // size] = matrix
    return start // 16 | leading // 16 << 16 | stride // 16 << 32 | {0: 0, 128: 1, 64: 2, 32: 3}[swizzle] << 62


def check_wgmma(operand, result, n, swizzle, a_form, b_mn_major):
    k = 16 if operand == "f16" else 32
    a, b = small_integers((64, k), DTYPES[operand]), small_integers((n, k), DTYPES[operand], 1)
    c = small_integers((64, n), DTYPES[result])
    memory = np.zeros(48 * 1024, np.uint8)
    descriptors = (
        place_operand(memory, a, 0, swizzle, a_form == "mn"),
        place_operand(memory, b, 16384, swizzle, b_mn_major),
    )
    a_held = np.concatenate([operand_fragment(rows) for rows in np.split(a, 4)])
    d = np.concatenate([accumulator_fragment(rows) for rows in np.split(c, 4)])
    flags = "" if operand == "s8" else ", 1, -1" + f", {int(a_form == 'mn')}" * (a_form != "held") + f", {b_mn_major:d}"
    body = f"""
        mul.lo.u32 %r0, %t, 16;
        copy: cvt.u64.u32 %d0, %r0; add.u64 %d0, %d0, %a0; add.u32 %r1, %r0, %s;
        cp.async.cg.shared.global [%r1], [%d0], 16;
        add.u32 %r0, %r0, 2048; setp.lt.u32 %p0, %r0, {memory.size}; @%p0 bra copy;
        cp.async.wait_all; fence.proxy.async; bar.sync 0;
        {per_thread("ld", "%a1", 4, 4)} {per_thread("ld", "%a2", 10, words(d))}
        shr.u32 %r0, %s, 4; cvt.u64.u32 %d0, %r0;
        add.u64 %d1, %d0, {descriptors[0]}; add.u64 %d2, %d0, {descriptors[1]};
        wgmma.fence.sync.aligned;
        wgmma.mma_async.sync.aligned.m64n{n}k{k}.{result}.{operand}.{operand} {registers(10, words(d))},
            {registers(4, 4) if a_form == "held" else "%d1"}, %d2, 1{flags};
        wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;
        {per_thread("st", "%a2", 10, words(d))}"""
    launch(kernel(body, 3), grid=1, block=128, args=[memory, a_held, d], shared_bytes=memory.size)
    expected = c + (a.astype(int) @ b.T) * (-1 if flags else 1)
    np.testing.assert_array_equal(d, np.concatenate([accumulator_fragment(rows) for rows in np.split(expected, 4)]))


@pytest.mark.parametrize("swizzle", [0, 32, 64, 128])
@pytest.mark.parametrize("a_form", ["k", "mn", "held"])
@pytest.mark.parametrize(("operand", "result"), TYPES)
def test_wgmma_layouts(operand, result, swizzle, a_form):
    if operand == "s8":  # it has only K-major operands
        check_wgmma(operand, result, 256 if a_form == "mn" else 24, swizzle, a_form.replace("mn", "k"), False)
    else:
        for b_mn_major in (False, True):
            check_wgmma(operand, result, 128, swizzle, a_form, b_mn_major)


def test_wgmma_of_every_width():
    for n in range(8, 257, 8):
        check_wgmma("f16", "f32", n, 128, "k", n % 16 == 0)
