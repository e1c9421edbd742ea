"""Broken PTX gives one of our errors. It never crashes, hangs or passes as a no-op."""

import contextlib
import ctypes
import random
import re

import numpy as np
import pytest

from tcsched import TcschedError
from tcsched._base.errors import Refused
from tcsched._cuda.nvrtc import compile_cuda
from tcsched.emulator import launch
from tcsched.emulator._library import core
from tcsched.emulator._ptx import decode
from tcsched.emulator._run import run
from tcsched.emulator._tensor_map import encode_tensor_map
from tests.emulator import test_clusters, test_compiled, test_faults
from tests.emulator.support import kernel, registers

FOUR, EIGHT = registers(10, 4), registers(10, 8)
MATRICES = f"""
    st.shared.v4.b32 [%s], {{0, 0, 0, 0}}; bar.sync 0; ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {FOUR}, [%s];
    mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {FOUR}, {FOUR}, {{%r1, %r2}}, {FOUR};
    wmma.load.a.sync.aligned.row.m32n8k16.shared.f16 {EIGHT}, [%s], 0;
    wmma.mma.sync.aligned.row.col.m32n8k16.f32.f32 {EIGHT}, {EIGHT}, {EIGHT}, {EIGHT}; bar.sync 0;
    @%p0 wmma.store.d.sync.aligned.col.m8n32k16.shared.f32 [%s], {EIGHT}, 8;
    cvt.rn.f16x2.f32 %r3, %r4, 0f3F800000; fma.rn.relu.f16x2 %r3, %r3, %r3, %r3; mov.b64 {{%r3, %r4}}, %d1;
    setp.ltu.and.f32 %p1|%p2, %r3, 1.5, !%p0; elect.sync %r3|%p1, -1; div.s32 %r3, %r4, %r5; bar.sync 0;"""
TENSOR_STORE = """
    fence.proxy.async; bar.sync 0; @%first cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%map, {0, 1}], [%s];
    cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;"""
BODIES = [MATRICES + TENSOR_STORE, *dict.fromkeys(case[0] for case in test_faults.CASES.values())]
TOKEN = re.compile(r"\.?[\w%$:]+|\s+|.")
ODD_TOKENS = [
    *'{}[](),;|!@_-+<>"\0é²',
    "",
    "/*",
    "0",
    "-1",
    "4294967296",
    "9" * 30,
    "0x",
    "0f",
    "1e999",
    "1.0e99",
    "08",
]


@pytest.mark.parametrize(
    ("statement", "words"),
    [
        ("frobnicate.u32 %r0, %r1;", "unknown instruction frobnicate"),
        ("add.weird.u32 %r0, %r1, %r2;", "unknown modifier .weird"),
        ("ld.global.u32.u32 %r0, [%a0];", "unknown modifier .u32"),
        ("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 %r0, %r0, %r0, %r0;", "tf32"),
        ("barrier.cluster.arrive.acquire;", "unknown modifier .acquire"),
        ("add.u32 %r0, %r1;", "takes 3 operands"),
        ("add.u32 %r0, %r1, %d1;", "%d1 has 64 bits"),
        ("mov.u32 %r0, %clock;", "unknown register %clock"),
        ("mov.u32 %r200, 0;", "%r200 is not a register"),
        ("mov.u32 %tid.x, 0;", "is not a register"),
        ("bra nowhere;", "no label nowhere"),
        ("call vprintf, ();", "calls vprintf"),
        (".reg .v4 .b32 wide;", "unknown directive .v4"),
    ],
)
def test_a_refusal_names_the_line_and_the_cause(statement, words):
    with pytest.raises(Refused, match=f"PTX line 8: .*{re.escape(words)}"):
        launch(kernel(statement, 1), grid=1, block=1, args=[0])


@pytest.mark.parametrize(
    "ptx",
    [
        "",
        ".entry k() {" + "{" * 5000 + "}" * 5001,
        ".func f() { call f; call f; } .entry k() { call f; }",
        ".entry k() { .local .b8 big[99999999]; st.local.u8 [big], 0; }",
        ".entry k() { .reg .pred %p; not.pred %p, " + "!" * 5000 + "%p; }",
        ".entry k() { " + ".align 1 " * 20000 + "}",
        "/*" * 50000,
    ],
    ids=["empty", "deep", "recursive", "huge", "negations", "long", "comments"],
)
def test_hostile_text_is_refused(ptx):
    with pytest.raises(Refused):
        decode(ptx)


def test_text_cut_off_anywhere_is_refused():
    ptx = kernel(test_faults.PROLOGUE + test_faults.WGMMA).rstrip()
    for length in range(len(ptx)):
        with pytest.raises(Refused):
            decode(ptx[:length])


def test_the_core_refuses_a_blob_that_is_cut_off_or_of_another_version():
    blob, message = decode(kernel(test_faults.PROLOGUE)).blob, ctypes.create_string_buffer(200)
    for length in range(len(blob)):
        assert not core().tcemu_load(blob, length, message, 200)
    assert not core().tcemu_load(blob[:7] + b"\1" + blob[8:], len(blob), message, 200)
    assert b"version" in message.value


def garble(text, start, vocabulary, generator):
    tokens = TOKEN.findall(text[start:])
    places = [n for n, token in enumerate(tokens) if not token.isspace()]
    for place in generator.sample(places, generator.choice([1, 1, 2])):
        # A token of the same sort often still decodes, and so reaches the core.
        alike = vocabulary.get(sort_of(tokens[place]), ODD_TOKENS)
        tokens[place] = generator.choice(alike if generator.random() < 0.7 else ODD_TOKENS)
    return text[:start] + "".join(tokens)


def sort_of(token):
    return "0" if token.isdigit() else token[:2] if token.startswith("%") else "a" if token.isalpha() else token[:1]


def vocabulary_of(text):
    vocabulary = {}
    for token in sorted(set(TOKEN.findall(text))):
        vocabulary.setdefault(sort_of(token), []).append(token)
    return vocabulary


@pytest.mark.parametrize("count", [300, pytest.param(6000, marks=pytest.mark.full)])
def test_garbled_clusters_run_or_raise(count):
    generator = random.Random(count)
    texts = [kernel(test_clusters.PROLOGUE + body) for body in test_clusters.BODIES.values()]
    texts.append(test_clusters.pair_matmul(128)[0])
    vocabulary, data, finished = vocabulary_of("".join(texts)), np.zeros(8192, np.uint32), 0
    shape = {"grid": 2, "cluster": 2, "shared_bytes": 8192, "max_steps": 5000}
    for _ in range(count):
        text = generator.choice(texts)
        garbled = garble(text, text.index("%cluster_ctarank"), vocabulary, generator)
        with contextlib.suppress(TcschedError):
            run(garbled, block=128 if "tcgen05" in text else 64, args=[data, data.copy()], **shape)
            finished += 1
    assert 0.02 * count < finished < 0.9 * count


@pytest.mark.parametrize("count", [2000, pytest.param(40000, marks=pytest.mark.full)])
def test_garbled_kernels_run_or_raise(count):
    generator = random.Random(count)
    texts = [kernel(test_faults.PROLOGUE + body, tensor_map=True) for body in BODIES]
    compiled = compile_cuda(test_compiled.MODULE, "sm_75").ptx
    vocabulary = vocabulary_of("".join(texts) + compiled)
    data, finished = np.zeros(4096, np.uint32), 0
    tensor_map = encode_tensor_map("uint32", data.ctypes.data, [8, 8], [32], [8, 2])
    for attempt in range(count):
        if attempt % 10:
            text = generator.choice([texts[0], generator.choice(texts)])
            start, options = text.index("%r9, 4, %a1;"), {"args": [data, data.copy(), tensor_map], "block": 128}
        else:
            text, start, options = compiled, 0, {"args": [data, bytes(16)], "block": 32, "name": "calls"}
        with contextlib.suppress(TcschedError):
            run(garble(text, start, vocabulary, generator), grid=1, shared_bytes=8192, max_steps=5000, **options)
            finished += 1
    assert 0.05 * count < finished < 0.9 * count
