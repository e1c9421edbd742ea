"""Each host encodes tensor maps that start inside a merged projection, for the extents of each call."""

import pytest

import tcsched
from tcsched._runtime.call import call_kernel
from tcsched._tools.export.write import write_kernels
from tcsched.emulator._driver import call_on_mock_driver
from tests.compiler.passes.models import model, named, nn, op
from tests.kernels.attention.support import assert_close, attend, normal
from tests.kernels.attention.test_warp_specialized import GPUS, build, each_template
from tests.tools.export.test_functions import child_calls_plainly, compile_library

pytestmark = pytest.mark.slow
HEADS, WIDTH, TOKENS = 2, 24, 150
PITCH = 3 * HEADS * WIDTH
MERGED = normal(2, TOKENS, PITCH)


def assert_attends(output, merged):
    q, k, v = merged.reshape(len(merged), -1, 3, HEADS, WIDTH).transpose(2, 0, 3, 1, 4)
    assert_close(output.swapaxes(1, 2), *attend(q, k, v))


def child_calls_from_python(kernel):
    return call_kernel(kernel, [MERGED] * 3)


@each_template
def test_python_and_c(template, tmp_path):
    shape = f"b=1,heads={HEADS},seq_q=64,seq_kv=64,head_dim={WIDTH},dynamic=b+seq_q+seq_kv"
    kernel = build(f"{shape},layout=BSHD,pitch={PITCH},offset=0x{PITCH // 3}x{2 * PITCH // 3}", template, 128, 32)
    assert_attends(call_on_mock_driver(GPUS[template], child_calls_from_python, kernel), MERGED)
    write_kernels([kernel], tmp_path, "net")
    jobs = [(kernel, [MERGED] * 3, {"b": 2, "seq_q": TOKENS, "seq_kv": TOKENS})]
    (output,) = call_on_mock_driver(GPUS[template], child_calls_plainly, compile_library(tmp_path), jobs)
    assert_attends(output, MERGED)


@each_template
def test_a_model_for_long_sequences_takes_it_by_default(template, tmp_path):
    def body(x):
        parts = (op.strided_slice(x, [2], [start], [start + PITCH // 3]) for start in range(0, PITCH, PITCH // 3))
        return nn.attention(*(op.reshape(named(part), [2, -1, HEADS, WIDTH]) for part in parts))

    mod, profiles = model(body, ((2, "tokens", PITCH), "float16")), [{"x": (2, 1024, PITCH)}]
    compiled = tcsched.compile(mod, GPUS[template], tmp_path / "model.so", profiles=profiles)
    (attention,) = (each for each in compiled.report["ops"] if "seq_q=1024" in str(each["workload"]))
    assert (attention["implementation"], f"pitch={PITCH}" in attention["workload"]) == (template, True)
    with tcsched.load(compiled.path, device="emulator") as loaded:
        for merged in (normal(2, 1031, PITCH), MERGED):
            (output,) = loaded({"x": merged}).values()
            assert_attends(output, merged)
