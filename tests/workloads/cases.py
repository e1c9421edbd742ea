"""Random small workloads of every operator, layout and epilogue."""

import math

from hypothesis import assume
from hypothesis import strategies as st

from tcsched._base.errors import Refused
from tcsched._workloads.epilogue import parse_epilogue
from tcsched._workloads.gemm.conv import SPATIAL_LETTERS, Conv
from tcsched._workloads.gemm.matmul import Matmul

_NUMERICS = st.sampled_from(
    [
        ("float16", ""),
        ("float16", "bias+residual+relu"),
        ("float16", "scale(0.5)+bias+gelu"),
        ("float16", "scale+silu+clip(0:6)"),
        ("int8", "bias"),
        ("int8", "bias+requantize(3)+relu"),
    ]
).map(lambda pair: {"dtype": pair[0], "epilogue": parse_epilogue(pair[1])})


@st.composite
def matmuls(draw):
    sizes = {key: draw(st.integers(1, 40)) for key in "mnk"}
    flags = {key: draw(st.booleans()) for key in ("transpose_a", "transpose_b")}
    return Matmul(b=draw(st.none() | st.integers(1, 3)), **sizes, **flags, **draw(_NUMERICS))


@st.composite
def convs(draw):
    transposed = draw(st.booleans())
    rank, groups = 2 if transposed else draw(st.integers(1, 3)), draw(st.integers(1, 2))
    letters = SPATIAL_LETTERS[rank]

    def each(low, high, count=rank):
        return tuple(draw(st.integers(low, high)) for _ in range(count))

    stride, dilation = each(1, 3), each(1, 2)
    assume(not transposed or max(map(math.gcd, stride, dilation)) == 1)
    try:
        return Conv(
            n=draw(st.integers(1, 2)),
            image=each(3, 7),
            ci=groups * draw(st.integers(2, 5)),
            co=groups * draw(st.integers(1, 5)),
            kernel=each(1, 3),
            stride=stride,
            dilation=dilation,
            pad=each(0, 2) * 2 if draw(st.booleans()) else each(0, 2, 2 * rank),
            groups=groups,
            layout=draw(st.sampled_from([f"N{letters}C", f"NC{letters}"])),
            kernel_layout="".join(draw(st.permutations("OI" + letters))),
            transposed=transposed,
            **draw(_NUMERICS),
        )
    except Refused:
        assume(False)


workloads = matmuls() | convs()
