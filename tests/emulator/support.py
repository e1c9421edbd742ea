"""Small kernels for the emulator's tests."""

import numpy as np

from tcsched._cuda.nvrtc import compile_cuda
from tcsched.emulator import launch


def kernel(body, pointers=2, tensor_map=False):
    """Hand-written PTX. %a0, %a1... hold the pointers, %t the thread, %s the shared memory and %map the tensor map."""
    params = [f".param .u64 a{n}" for n in range(pointers)] + [".param .align 64 .b8 map[128]"] * tensor_map
    loads = " ".join(f"ld.param.u64 %a{n}, [a{n}];" for n in range(pointers))
    if tensor_map:
        loads += " mov.u64 %map, map; cvta.param.u64 %map, %map;"
    return f""".version 8.5
.target sm_90a
.address_size 64
.extern .shared .align 1024 .b8 memory[];
.visible .entry test({", ".join(params)}) {{
.reg .pred %p<9>, %first; .reg .b16 %h<9>; .reg .b32 %r<200>, %t, %s; .reg .b64 %d<9>, %a<9>, %map;
{loads} mov.u32 %t, %tid.x; mov.u32 %s, memory; setp.eq.u32 %first, %t, 0;
{body}
}}
"""


def wait_for(barrier, parity=0):
    return f"{{ again: mbarrier.try_wait.parity.shared.b64 %p8, [{barrier}], {parity}; @!%p8 bra again; }}"


def registers(first, count):
    return "{" + ", ".join(f"%r{n}" for n in range(first, first + count)) + "}"


def per_thread(verb, pointer, first, count):
    """Loads or stores registers from an array of [thread][count] words."""
    moves = [
        f"ld.global.b32 %r{first + n}, [%d8+{4 * n}];"
        if verb == "ld"
        else f"st.global.b32 [%d8+{4 * n}], %r{first + n};"
        for n in range(count)
    ]
    return f"mad.wide.u32 %d8, %t, {4 * count}, {pointer}; " + " ".join(moves)


def run_cuda(source, *args, grid=1, block=32, name=None, arch="sm_80"):
    return launch(compile_cuda(source, arch).ptx, grid=grid, block=block, args=args, name=name)


def small_integers(shape, dtype, seed=0):
    limit = 128 if np.dtype(dtype) == np.int8 else 4
    return np.random.default_rng([seed, *shape]).integers(-limit, limit, shape).astype(dtype)
