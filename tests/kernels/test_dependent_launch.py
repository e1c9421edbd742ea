"""From sm_90 on, every template's kernels wait for earlier launches before they touch global memory."""

import re

import pytest

import tcsched
from benchmarks.sass import _cuobjdump, parse_instructions
from tcsched._kernels.templates.registry import TEMPLATES
from tests.emulator.test_mutations import CASES

GLOBAL_ACCESSES = ("LDG", "STG", "LD", "ST", "ATOMG", "REDG", "LDGSTS", "UTMALDG", "UTMASTG", "UBLKCP")
WAIT, LAUNCH_DEPENDENTS = "ACQBULK", "PREEXIT"
QUICK = {"wgmma with TMA", "tcgen05 with cp.async", "mma through registers, with a residual"}


def reached_before_wait(code):
    """Every instruction that a thread can run, on some path, before an unguarded wait."""
    places, reached, pending = {each.address: at for at, each in enumerate(code)}, set(), [0]
    while pending:
        if (at := pending.pop()) in reached or (code[at].family == WAIT and not code[at].guard):
            continue
        reached.add(at)
        target = re.search(r"0x[0-9a-f]+$", code[at].operands) if code[at].family in ("BRA", "CALL") else None
        pending += [places[int(target[0], 16)]] if target else []
        always_jumps = code[at].family == "BRA" and target[0] == code[at].operands
        if code[at].guard or not (always_jumps or code[at].family in ("EXIT", "RET", "BPT")):
            pending.append(at + 1)
    return [code[at] for at in sorted(reached)]


def assert_waits_first(ptx, cubin):
    """In the machine code, no path reaches an access, an exit or the signal to the next kernel without the wait."""
    assert "ld.global.nc" not in ptx
    for code in map(parse_instructions, _cuobjdump(cubin).split("Function : ")[1:]):
        too_soon = (*GLOBAL_ACCESSES, "EXIT", LAUNCH_DEPENDENTS)
        assert [str(each) for each in reached_before_wait(code) if each.family in too_soon] == []
        assert LAUNCH_DEPENDENTS in {each.family for each in code}
        assert not any(each.family == "LDG" and "CONSTANT" in each.opcode for each in code)


@pytest.mark.parametrize("case", [pytest.param(case, marks=[pytest.mark.slow] * (case not in QUICK)) for case in CASES])
def test_every_thread_waits_before_its_first_access(case):
    spec, gpu, config = CASES[case]
    kernel = tcsched.build(spec, gpu if gpu == "b200" else "h100", config)
    assert all(launch.programmatic for launch in kernel.program.launches)
    assert_waits_first(kernel.ptx, kernel.cubin)


def test_tensor_memory_is_allocated_before_the_next_kernel_is_let_in():
    """That one could otherwise take it first, and then wait for this one."""
    kernels = [tcsched.build(*case) for case in CASES.values() if case[1] == "b200"]
    for entry in (entry for kernel in kernels for entry in kernel.ptx.split(".entry")[1:] if "tcgen05.alloc" in entry):
        assert re.search(r"tcgen05\.alloc.*(?:bar\.sync|barrier\.cluster\.wait).*launch_dependents", entry, re.DOTALL)
    assert {kernel.config["template"] for kernel in kernels} == {name for name in TEMPLATES if "tcgen05" in name}


def test_a_kernel_for_an_earlier_gpu_is_launched_in_the_ordinary_way():
    """Its PTX has no wait, even where a later GPU's driver compiles it."""
    kernel = tcsched.build(*CASES["wmma with split-K"])
    assert "griddepcontrol" not in kernel.ptx
    code = parse_instructions(_cuobjdump(kernel.cubin).split("Function : ")[1])
    assert {"LDG", "EXIT"} <= {each.family for each in reached_before_wait(code)}
    assert not any(launch.programmatic for launch in kernel.program.launches)
