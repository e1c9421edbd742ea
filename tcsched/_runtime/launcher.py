"""A GPU's driver as the Python host's device. A repeat launch only rewrites a few words and calls the driver."""

import ctypes
import functools
import struct
from collections.abc import Sequence
from typing import Any

from tcsched._base.errors import Refused
from tcsched._base.sizes import bind
from tcsched._cuda.driver import DRIVER_LIBRARY, LocalDevice, checked, error_of, why_driver_too_old
from tcsched._runtime.gpu import Device
from tcsched._runtime.host import Enqueue, Host
from tcsched._runtime.kernel import Kernel
from tcsched._runtime.program import COUNTERS, Argument, Launch, Pointer, Scalar, TensorMap

# The driver's CUtensorMapDataType, CUtensorMapSwizzle and CUtensorMapL2promotion. A copy has no use for a sign.
TENSOR_MAP_DTYPES = {"int8": 0, "uint8": 0, "int32": 3, "float16": 6, "float32": 7}
TENSOR_MAP_SWIZZLES = {0: 0, 32: 1, 64: 2, 128: 3}
TENSOR_MAP_L2_PROMOTION = 2
_TENSOR_MAP_BYTES = 128  # also its alignment
_REMEMBERED_ADDRESSES = 256
_TEGRA_CAPABILITIES = (87, 88, 110)  # Orin, its relative, and Thor


def capabilities_that_run(kernel: Kernel) -> list[int]:
    """Machine code runs on its own arch, and on later ones of the same major version.

    That of an `a` arch does not, and the Tegra GPUs neither run another arch's code nor share theirs.
    """
    built = kernel.gpu.capability
    if kernel.arch.endswith("a") or built in _TEGRA_CAPABILITIES:
        return [built]
    return [later for later in range(built, built // 10 * 10 + 10) if later not in _TEGRA_CAPABILITIES]


def require_fit(kernel: Kernel, device: LocalDevice) -> None:
    if too_old := why_driver_too_old(kernel.cuda, device.driver_version):
        raise Refused(too_old)
    shared_bytes = max(launch.shared_bytes for launch in kernel.program.launches)
    if device.capability not in capabilities_that_run(kernel):
        reason = f"is for {kernel.arch}, and the {device.name} is sm_{device.capability}"
    elif shared_bytes > device.shared_bytes_per_block:
        reason = (
            f"needs {shared_bytes:,} bytes of shared memory, and the {device.name} "
            f"has {device.shared_bytes_per_block:,}"
        )
    else:
        return
    raise Refused(f"this kernel, built for {kernel.gpu}, {reason}. Build it with gpu='local'.")


class LoadedKernel(Host):
    """A kernel's code on one GPU, until `unload`."""

    def __init__(self, device: Device, kernel: Kernel) -> None:
        require_fit(kernel, device.info)
        super().__init__(kernel, device.info.sms)
        self.device, cuda = device, device.cuda
        # The mock driver checks the cubin, but can run only PTX.
        if give_ptx := getattr(ctypes.CDLL(DRIVER_LIBRARY), "tcsched_mock_driver_give_ptx_of_next_cubin", None):
            give_ptx(kernel.ptx.encode())
        with device.current():
            self._module = checked(cuda.cuModuleLoadData(kernel.cubin), f"loading the kernel for {kernel.workload}")
            launches = kernel.program.launches
            self._functions = {each.name: self._function(each.name, each.shared_bytes) for each in launches}
        self._context, self._get_context = int(device.context), cuda.cuCtxGetCurrent

    def _function(self, name: str, shared_bytes: int) -> Any:
        cuda = self.device.cuda
        function = checked(cuda.cuModuleGetFunction(self._module, name.encode()), f"finding {name}")
        if shared_bytes:  # static shared memory also counts towards the 48 KiB that need no opt-in
            attribute = cuda.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            checked(cuda.cuFuncSetAttribute(function, attribute, shared_bytes), f"giving {name} its shared memory")
        return function

    def launch(
        self, addresses: Sequence[int], stream: int = 0, extents: Sequence[int] = (), *, again: bool = False
    ) -> None:
        if int(self._get_context()[1] or 0) == self._context:
            super().launch(addresses, stream, extents, again=again)
        else:
            with self.device.current():
                super().launch(addresses, stream, extents, again=again)

    def _clear_counters(self, address: int, stream: int) -> None:
        count = self.kernel.program.counters
        checked(self.device.cuda.cuMemsetD32Async(address, 0, count, stream), "clearing a kernel's counters")

    def _prepare(self, launch: Launch[int]) -> Enqueue:
        parameters, launch_kernel = _Parameters(self.kernel, launch.args), self.device.cuda.cuLaunchKernelEx
        function, config = self._functions[launch.name], _launch_config(self.device.cuda, launch)

        def enqueue(addresses: Sequence[int], stream: int) -> None:
            config.hStream = stream
            (status,) = launch_kernel(config, function, parameters.table_for(addresses), 0)
            if status:
                raise error_of(status, f"launching the kernel for {self.kernel.workload}")

        return enqueue

    def unload(self) -> None:
        """Call it once the kernel's launches have finished."""
        self.device.release(self.device.cuda.cuModuleUnload, self._module)


def _launch_config(cuda: Any, launch: Launch[int]) -> Any:
    """A CUlaunchConfig, but for its stream. A GPU before sm_90 may refuse either attribute even at its default."""
    config, attributes = cuda.CUlaunchConfig(), []
    config.gridDimX, config.gridDimY, config.gridDimZ = launch.grid
    config.blockDimX, config.blockDimY, config.blockDimZ = launch.block
    config.sharedMemBytes = launch.shared_bytes
    if launch.cluster > 1:
        attributes.append(cluster := cuda.CUlaunchAttribute())
        cluster.id = cuda.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        cluster.value.clusterDim.x, cluster.value.clusterDim.y, cluster.value.clusterDim.z = launch.cluster, 1, 1
    if launch.programmatic:
        attributes.append(programmatic := cuda.CUlaunchAttribute())
        programmatic.id = cuda.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        programmatic.value.programmaticStreamSerializationAllowed = 1
    config.attrs, config.numAttrs = attributes, len(attributes)
    return config


class _Parameters:
    """A launch's arguments in host memory. The driver copies them during the call, so the next may rewrite them."""

    def __init__(self, kernel: Kernel, args: Sequence[Argument]) -> None:
        names = [tensor.name for tensor in kernel.tensors]
        names += [COUNTERS] * (Pointer(COUNTERS) in args)
        self._layout, self._addresses = struct.Struct(f"{len(names)}Q"), (ctypes.c_uint64 * len(names))()
        self._scalars = (ctypes.c_int64 * len(args))()  # on a little-endian CPU, each serves as an int32 too
        self._maps: list[tuple[int, _EncodedMap]] = []
        self._table = (ctypes.c_void_p * len(args))()
        for place, arg in enumerate(args):
            if isinstance(arg, Scalar):
                self._scalars[place] = arg.value
                self._table[place] = ctypes.addressof(self._scalars) + 8 * place
            elif isinstance(arg, Pointer):
                self._table[place] = ctypes.addressof(self._addresses) + 8 * names.index(arg.tensor)
            else:
                encoded = _EncodedMap(arg, bind(arg.bits_to_clear(kernel.gpu), {}))
                self._maps.append((names.index(arg.tensor), encoded))
                self._table[place] = encoded.host_address

    def table_for(self, addresses: Sequence[int]) -> int:
        """The address of what `cuLaunchKernelEx` calls `kernelParams`."""
        self._layout.pack_into(self._addresses, 0, *addresses[: len(self._addresses)])
        for index, encoded in self._maps:
            encoded.point_at(addresses[index])
        return ctypes.addressof(self._table)


class _EncodedMap:
    """A CUtensorMap at `host_address`. ctypes encodes it, so we choose its alignment and convert its shape once."""

    def __init__(self, spec: TensorMap[int], bits_to_clear: int) -> None:
        self._bits_to_clear, self._offset_bytes = bits_to_clear, spec.offset_bytes
        storage = ctypes.create_string_buffer(2 * _TENSOR_MAP_BYTES)
        padding = -ctypes.addressof(storage) % _TENSOR_MAP_BYTES
        self._bytes = (ctypes.c_char * _TENSOR_MAP_BYTES).from_buffer(storage, padding)
        self.host_address = ctypes.addressof(self._bytes)
        # Allocators hand out the same few addresses again and again.
        self._encoded = functools.lru_cache(_REMEMBERED_ADDRESSES)(self._encode)
        rank = len(spec.dims)
        self._before = (self._bytes, TENSOR_MAP_DTYPES[spec.dtype], rank)
        no_interleave = zero_fill = 0
        self._after = (
            (ctypes.c_uint64 * rank)(*spec.dims),
            (ctypes.c_uint64 * rank)(*spec.stride_bytes),
            (ctypes.c_uint32 * rank)(*spec.box),
            (ctypes.c_uint32 * rank)(*[1] * rank),
            no_interleave,
            TENSOR_MAP_SWIZZLES[spec.swizzle_bytes],
            TENSOR_MAP_L2_PROMOTION,
            zero_fill,
        )

    def point_at(self, address: int) -> None:
        self._bytes.raw = self._encoded(address)

    def _encode(self, address: int) -> bytes:
        if status := _encode_tiled()(*self._before, ctypes.c_void_p(address + self._offset_bytes), *self._after):
            raise error_of(status, "encoding a tensor map")
        (ctypes.c_uint64 * 2).from_buffer(self._bytes)[1] &= ~self._bits_to_clear
        return self._bytes.raw


@functools.cache
def _encode_tiled() -> Any:
    return ctypes.CDLL(DRIVER_LIBRARY).cuTensorMapEncodeTiled
