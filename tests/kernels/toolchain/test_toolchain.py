"""NVRTC and the cache."""

import json
import subprocess
import sys

import pytest

import tcsched
from tcsched._cuda.nvrtc import CompileError, compile_cuda
from tcsched._kernels import build as build_module
from tcsched._runtime.kernel import kernel_from_json, kernel_to_json

SPEC = "dense:m=16,n=16,k=16"

SERIALISED_WGMMA = """
extern "C" __global__ void touches_sums_in_flight(float* out, unsigned long long descriptor, int trips) {
  float a = 0, b = 0, c = 0, d = 0;
  for (int i = 0; i < trips; ++i) {
    asm volatile("wgmma.fence.sync.aligned;");
    for (int twice = 0; twice < 2; ++twice) {
      asm volatile("wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {%0, %1, %2, %3}, %4, %4, 1, 1, 1, 0, 0;"
                   : "+f"(a), "+f"(b), "+f"(c), "+f"(d) : "l"(descriptor));
      a *= out[i];
    }
    asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;");
  }
  out[0] = a + b + c + d;
}
"""
IGNORED_SETMAXNREG = 'extern "C" __global__ void unbounded() { asm volatile("setmaxnreg.dec.sync.aligned.u32 40;"); }'
ON_THE_STACK = 'extern "C" __global__ void indexed(int* p) { int a[999] = {}; a[p[0]] = 1; *p = a[p[1]]; }'


@pytest.mark.parametrize(
    ("source", "defect"),
    [(SERIALISED_WGMMA, "serialized"), (IGNORED_SETMAXNREG, "setmaxnreg"), (ON_THE_STACK, "stack")],
    ids=["serialised", "ignored", "stack"],
)
def test_what_ptxas_complains_of_is_a_defect(source, defect):
    assert defect in compile_cuda(source, "sm_90a").resources.defect


def test_a_compile_error_is_named():
    with pytest.raises(CompileError, match="undeclared_name"):
        compile_cuda("__global__ void f() { undeclared_name(); }", "sm_80")


def test_a_cached_kernel_needs_no_tvm(tmp_path, monkeypatch):
    monkeypatch.setenv("TCSCHED_CACHE_DIR", str(tmp_path))
    kernel = tcsched.build(SPEC, "a100")
    script = f"import sys, tcsched; print(tcsched.build({SPEC!r}, 'a100').cubin_hash, 'tvm' in sys.modules)"
    printed = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert printed.split() == [kernel.cubin_hash, "False"]


def test_another_tvm_does_not_get_the_cached_kernel(tmp_path, monkeypatch):
    monkeypatch.setenv("TCSCHED_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(build_module, "_generator_digest", build_module._generator_digest.__wrapped__)

    def entries_after_a_build():
        tcsched.build(SPEC, "a100")
        return len(list((tmp_path / "kernels").iterdir()))

    assert [entries_after_a_build(), entries_after_a_build()] == [1, 1]
    monkeypatch.setattr(build_module, "installed_version", lambda package: "99.0")
    assert entries_after_a_build() == 2


@pytest.mark.parametrize(
    "damage", [lambda data: data[:-9], lambda data: b"", lambda data: data[:99] + b"?!" + data[101:]]
)
def test_a_damaged_cache_entry_is_rebuilt(tmp_path, monkeypatch, damage):
    monkeypatch.setenv("TCSCHED_CACHE_DIR", str(tmp_path))
    kernel = tcsched.build(SPEC, "a100")
    entries = {path: path.read_bytes() for path in tmp_path.glob("*/*")}
    assert entries
    for path, data in entries.items():
        path.write_bytes(damage(data))
    assert tcsched.build(SPEC, "a100") == kernel
    assert {path: path.read_bytes() for path in entries} == entries


def test_a_cache_that_cannot_be_written_only_costs_time(tmp_path, monkeypatch):
    (tmp_path / "a file").touch()
    monkeypatch.setenv("TCSCHED_CACHE_DIR", str(tmp_path / "a file"))
    assert tcsched.build(SPEC, "a100").cubin.startswith(b"\x7fELF")


@pytest.mark.parametrize(("spec", "gpu"), [(SPEC + ",dynamic=m", "a100"), ("dense:m=512,n=512,k=512", "h100")])
def test_a_kernel_is_plain_data(spec, gpu):
    kernel = tcsched.build(spec, gpu, {})
    assert vars(kernel_from_json(json.loads(json.dumps(kernel_to_json(kernel))))) == vars(kernel)
