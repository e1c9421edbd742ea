"""The public Python API, as one fact a line. The same code describes the release and today's package."""

import functools
import inspect

import numpy as np

import tcsched

_CONVS = ("conv1d", "conv2d", "conv3d", "conv2d_transpose")
_OPERATORS = ("dense", "batch_matmul", *_CONVS)
_FUNCTIONS = (
    *("build", "space", "estimate", "dense", "batch_matmul", "conv2d", "compile", "tune", "pipeline"),
    *("attention", "load", "relay.workloads"),
    *(f"strategy.{name}" for name in ("register", "pin", "bar", "implementations")),
    *(f"topi.{prefix}{name}" for prefix in ("", "schedule_") for name in _OPERATORS),
    *("relay.register", "relay.unregister", "emulator.launch"),
)
_ERRORS = ("TcschedError", "IllegalWorkload", "emulator.KernelFault")

_GPUS = ("t4", "a100", "a10", "rtx3090", "orin", "l4", "rtx4090", "h100", "h200", "b200", "rtx5090", "sm_86", "sm_90a")
_SHARED_KEYS = ("op", "dtype", "out", "accumulate", "dynamic")
_MATMUL_KEYS = (*_SHARED_KEYS, "m", "n", "k", "b", "transpose_a", "transpose_b")
_CONV_KEYS = (*_SHARED_KEYS, "n", "ci", "co", "groups", "layout", "image", "kernel", "stride", "pad", "dilation")
_SPECS = {
    "dense:k=96,n=48,m=8,dynamic=m,transpose_b=0,epilogue=bias+scale(0.125)+clip(0:6)+gelu_tanh": _MATMUL_KEYS,
    "dense:m=8,n=32,k=64,dtype=i8,epilogue=bias+requantize(-128)+relu": _MATMUL_KEYS,
    "batch_matmul:b=3,m=16,n=32,k=64,transpose_a=1,out=float32,epilogue=residual+silu+tanh": _MATMUL_KEYS,
    "conv1d:n=2,w=30,ci=16,co=32,kernel=3,dilation=2,layout=NCW,epilogue=gelu+sigmoid": _CONV_KEYS,
    "conv2d:n=2,h=9,w=7,ci=32,co=64,kernel=3x1,stride=2,pad=1x0,groups=2,kernel_layout=OHWI": _CONV_KEYS,
    "conv3d:n=1,d=4,h=5,w=6,ci=16,co=16,kernel=3,pad=1,accumulate=float16": _CONV_KEYS,
    "conv2d_transpose:n=1,h=5,w=6,ci=16,co=16,kernel=3,stride=2,output_pad=1": _CONV_KEYS,
}
_COUNTERS = ("macs", "shared_wavefronts", "bank_conflicts", "global_sectors", "global_bytes")
_PTX = """.visible .entry clear(.param .u64 values) {
    .reg .b32 %r0; .reg .b64 %address;
    ld.param.u64 %address, [values];
    mov.u32 %r0, %tid.x;
    mad.wide.u32 %address, %r0, 4, %address;
    st.global.u32 [%address], %r0;
}"""


def _public(name):
    return functools.reduce(getattr, name.split("."), tcsched)


def parameters(name, function):
    for position, parameter in enumerate(inspect.signature(function).parameters.values()):
        if parameter.kind is parameter.VAR_POSITIONAL:
            yield f"{name}: takes any number of arguments"
        elif parameter.kind is not parameter.VAR_KEYWORD:
            if parameter.kind is not parameter.KEYWORD_ONLY:
                yield f"{name}: argument {position} is {parameter.name}"
            if parameter.kind is not parameter.POSITIONAL_ONLY:
                yield f"{name}: takes the keyword {parameter.name}"
            if parameter.default is parameter.empty:
                yield f"{name}: requires {parameter.name}"
            else:
                yield f"{name}: {parameter.name} defaults to {parameter.default!r}"


def _members(name, value, members):
    return (f"{name}: has {member}" for member in members if hasattr(value, member))


def _values(name, value, members):
    return (f"{name}: {member} is {getattr(value, member)!r}" for member in members if hasattr(value, member))


def names():
    yield from (f"tcsched: exports {name}" for name in tcsched.__all__ if hasattr(tcsched, name))
    for name in _FUNCTIONS:
        yield f"{name}: can be called"
        yield from parameters(name, _public(name))
    for name in _ERRORS:
        bases = (base for base in (tcsched.TcschedError, ValueError, RuntimeError) if issubclass(_public(name), base))
        yield from (f"{name}: is caught as {base.__name__}" for base in bases)
    handle = "undo", "__enter__", "__exit__"
    yield from _members("relay.Registration", tcsched.relay.Registration, handle)
    for change, *args in (("register", "mine", {"template": "mma"}), ("pin", "mma"), ("bar", "mma")):
        with _public(f"strategy.{change}")("*", *args) as made:
            yield from _members(f"strategy.{change}()", made, handle)
    for op in _OPERATORS:
        for name, priority in tcsched.strategy.implementations(op).items():
            yield f"strategy.implementations({op!r}): {name} has priority {priority}"


def kernels():
    builds = {
        "wmma": ("dense:m=16,n=16,k=64,accumulate=float16", "t4", {"template": "wmma"}),
        "mma": ("dense:m=16,n=16,k=256", "a100", {"template": "mma", "block_k": 32, "split_k": 2}),
        "wgmma": ("dense:m=64,n=16,k=64", "h100", {"template": "wgmma"}),
        "empty config": ("dense:m=16,n=16,k=64", "a100", {}),
        "no config": ("dense:m=16,n=16,k=64", "a100", None),
    }
    for name, args in builds.items():
        kernel = tcsched.build(*args)
        yield from _values(f"kernel, {name}", kernel, ("origin", "notes") if args[2] else ("origin",))
        if args[2]:
            yield from (f"kernel, {name}: config has {key}" for key in kernel.config)
            yield f"kernel, {name}: has {len(kernel.launches)} launches"
    yield from parameters("kernel", kernel)
    for member, kind in (("config", dict), ("source", str), ("ptx", str), ("cubin", bytes)):
        if isinstance(getattr(kernel, member), kind):
            yield f"kernel: {member} is of type {kind.__name__}"
    for member in ("grid", "block", "shared_bytes"):
        yield f"kernel.launches[0]: {member} has the shape {np.shape(getattr(kernel.launches[0], member))}"


class _Called(Exception):
    """Carries a callback's arguments out of the build, before anything is compiled."""


def _callback_arguments(spec, gpu):
    def condition(*args):
        raise _Called(*args)

    with tcsched.strategy.register("*", "observer", {"template": "wmma"}, condition=condition):
        try:
            tcsched.build(spec, gpu)
        except _Called as called:
            return called.args
    raise AssertionError("the condition was not called")


def callbacks():
    for name in _GPUS:
        workload, gpu = _callback_arguments("dense:m=16,n=16,k=64", name)
        yield from _values(f"gpu {name}", gpu, ("name", "arch", "capability", "sms"))
    yield f"estimate: of a callback's arguments is above 0: {tcsched.estimate(workload, gpu) > 0}"
    yield f"space: of a callback's arguments holds a {type(tcsched.space(workload, gpu)[0]).__name__}"
    for spec, keys in _SPECS.items():
        workload, _ = _callback_arguments(spec, "a100")
        yield f"{spec}: is spelt {workload}"
        yield from _values(spec, workload, keys)


def emulator():
    values = np.zeros(32, np.int32)
    counters = tcsched.emulator.launch(_PTX, grid=1, block=32, args=[values])
    yield from _values("counters", counters, _COUNTERS)
    yield from (f"counters: {count} {kind} instructions" for kind, count in counters.instructions.items())
    store = next(line for line in counters.lines if line.opcode.startswith("st"))
    yield from _values("counters.lines", store, ("line", "opcode", "executed", *_COUNTERS))
    try:
        tcsched.emulator.launch(_PTX, grid=1, block=33, args=[values])
    except tcsched.emulator.KernelFault as fault:
        yield from _values("KernelFault", fault, ["kind"])
