"""The preamble of TVM's CUDA source. It includes libcu++ for a few names, which takes NVRTC five times as long."""

import re

_TVM_PREAMBLE = re.compile(r"  #include <cuda/std/cstdint>\n.*?using cuda::std::conditional;\n  }\n", re.DOTALL)
LIGHT_PREAMBLE = """\
  using int8_t = signed char;  using uint8_t = unsigned char;
  using int16_t = short;       using uint16_t = unsigned short;
  using int32_t = int;         using uint32_t = unsigned int;
  using int64_t = long;        using uint64_t = unsigned long;
  struct alignas(64) CUtensorMap { unsigned long long opaque[16]; };
"""


def with_light_preamble(source: str) -> str:
    light = _TVM_PREAMBLE.sub(lambda _: LIGHT_PREAMBLE, source, count=1)
    return source if "std::" in light else light
