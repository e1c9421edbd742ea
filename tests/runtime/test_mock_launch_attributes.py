"""Clusters and programmatic launches on the mock driver. Functions named `child_...` run in a process on it."""

import ctypes

import numpy as np
import pytest

from tcsched._base.errors import Failed
from tcsched._cuda.driver import checked
from tcsched._runtime.gpu import open_device
from tests.runtime.on_mock import on_mock, status_of

KERNELS = {
    "size": ("", "st.volatile.global.u32 [%a], %cluster_nctarank;"),
    "pair": (".explicitcluster .reqnctapercluster 2", "st.volatile.global.u32 [%a], %cluster_nctarank;"),
    "explicit": (".explicitcluster", ""),
    "waits": ("", "griddepcontrol.launch_dependents; griddepcontrol.wait; red.global.add.u32 [%a], %cluster_nctarank;"),
    "hurries": ("", "red.global.add.u32 [%a], %cluster_nctarank; griddepcontrol.wait;"),
}
MODULE = ".version 8.0\n.target sm_80\n.address_size 64\n" + "".join(
    f".visible .entry {name}(.param .u64 a) {directives} {{ .reg .b64 %a; ld.param.u64 %a, [a]; {body} }}\n"
    for name, (directives, body) in KERNELS.items()
)


class Session:
    def __init__(self):
        self.device = open_device()
        self.cuda, self.stream = self.device.cuda, self.device.stream
        self.cuda.cuCtxSetCurrent(self.device.context)
        module = checked(self.cuda.cuModuleLoadData(MODULE.encode() + b"\0"), "loading")
        self.functions = {
            name: checked(self.cuda.cuModuleGetFunction(module, name.encode()), "finding") for name in KERNELS
        }
        self.word = self.device.allocate(4)
        self.clear()

    def clear(self):
        self.cuda.cuMemsetD32Async(self.word, 0, 1, self.stream)

    def value(self):
        return self.device.download(self.word, (1,), "int32")[0]

    def config(self, grid=1, cluster=None, programmatic=False, shared_bytes=0):
        cuda, attributes = self.cuda, []
        if cluster is not None:
            attributes.append(attribute := cuda.CUlaunchAttribute())
            attribute.id = cuda.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
            attribute.value.clusterDim.x, attribute.value.clusterDim.y, attribute.value.clusterDim.z = cluster, 1, 1
        if programmatic:
            attributes.append(attribute := cuda.CUlaunchAttribute())
            attribute.id = cuda.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            attribute.value.programmaticStreamSerializationAllowed = 1
        config = cuda.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = grid, 1, 1
        config.blockDimX = config.blockDimY = config.blockDimZ = 1
        config.sharedMemBytes, config.hStream = shared_bytes, self.stream
        config.attrs, config.numAttrs = attributes, len(attributes)
        return config

    def launch(self, name, **options):
        arguments = (self.word,), (ctypes.c_void_p,)
        return status_of(self.cuda.cuLaunchKernelEx(self.config(**options), self.functions[name], arguments, 0))

    def attribute(self, name):
        return getattr(self.cuda.CUfunction_attribute, f"CU_FUNC_ATTRIBUTE_{name}")

    def set(self, kernel, name, value):
        return status_of(self.cuda.cuFuncSetAttribute(self.functions[kernel], self.attribute(name), value))

    def graph_of(self, *launches):
        cuda = self.cuda
        cuda.cuStreamBeginCapture(self.stream, cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL)
        assert [self.launch(name, **options) for name, options in launches] == ["SUCCESS"] * len(launches)
        return checked(
            cuda.cuGraphInstantiate(checked(cuda.cuStreamEndCapture(self.stream), "capturing"), 0), "building"
        )


def child_launches_clusters():
    gpu = Session()
    cuda = gpu.cuda
    assert gpu.launch("size", grid=8, cluster=4) == "SUCCESS" and gpu.value() == 4
    assert gpu.launch("pair", grid=4) == "SUCCESS" and gpu.value() == 2
    cuda.cuGraphLaunch(gpu.graph_of(("size", {"grid": 3, "cluster": 3})), gpu.stream)
    assert gpu.value() == 3
    for name, grid, cluster in [("size", 3, 2), ("size", 2, 0), ("size", 16, 16), ("pair", 4, 4), ("pair", 3, None)]:
        assert gpu.launch(name, grid=grid, cluster=cluster) == "INVALID_CLUSTER_SIZE"
    assert gpu.launch("explicit") == "INVALID_CLUSTER_SIZE"

    size, pair = gpu.functions["size"], gpu.functions["pair"]
    assert cuda.cuOccupancyMaxPotentialClusterSize(size, gpu.config())[1] == 8
    assert gpu.set("size", "NON_PORTABLE_CLUSTER_SIZE_ALLOWED", 1) == "SUCCESS"
    assert cuda.cuOccupancyMaxPotentialClusterSize(size, gpu.config())[1] == 16
    assert gpu.launch("size", grid=16, cluster=16) == "SUCCESS" and gpu.value() == 16
    assert gpu.launch("size", grid=32, cluster=32) == "INVALID_CLUSTER_SIZE"

    large = 200 * 1024  # so that an SM holds one block
    assert [gpu.set(name, "MAX_DYNAMIC_SHARED_SIZE_BYTES", large) for name in ("size", "pair")] == ["SUCCESS"] * 2
    assert cuda.cuOccupancyMaxActiveBlocksPerMultiprocessor(size, 128, large // 2)[1] == 2
    assert cuda.cuOccupancyMaxActiveClusters(pair, gpu.config(2, shared_bytes=large))[1] == 132 // 2
    assert cuda.cuOccupancyMaxActiveClusters(size, gpu.config(4, 4, shared_bytes=large))[1] < 132 // 4
    assert status_of(cuda.cuOccupancyMaxActiveClusters(size, gpu.config())) == "INVALID_CLUSTER_SIZE"

    assert cuda.cuFuncGetAttribute(gpu.attribute("REQUIRED_CLUSTER_WIDTH"), pair)[1] == 2
    assert gpu.set("pair", "REQUIRED_CLUSTER_WIDTH", 4) == "NOT_PERMITTED"
    for axis, blocks in (("WIDTH", 5), ("HEIGHT", 1), ("DEPTH", 1)):
        gpu.set("size", f"REQUIRED_CLUSTER_{axis}", blocks)
    assert gpu.launch("size", grid=5) == "SUCCESS" and gpu.value() == 5
    assert gpu.launch("size", grid=10, cluster=2) == "INVALID_CLUSTER_SIZE"


def test_a_cluster_must_fit_the_grid_the_function_and_the_gpu():
    on_mock(child_launches_clusters, gpu="h100")


def child_is_too_old():
    gpu = Session()
    assert gpu.launch("size", grid=2, cluster=2) == "INVALID_CLUSTER_SIZE"
    assert gpu.launch("waits", programmatic=True) == "NOT_SUPPORTED"
    assert gpu.set("size", "NON_PORTABLE_CLUSTER_SIZE_ALLOWED", 1) == "INVALID_VALUE"


def test_an_a100_has_neither_clusters_nor_programmatic_launches():
    on_mock(child_is_too_old)


def child_overlaps_launches(in_graph):
    gpu = Session()
    waits, hurries = (("waits", {"programmatic": True}), ("hurries", {"programmatic": True}))

    def enqueue(*launches):
        if in_graph:
            gpu.cuda.cuGraphLaunch(gpu.graph_of(*launches), gpu.stream)
        else:
            assert {gpu.launch(name, **options) for name, options in launches} == {"SUCCESS"}

    # Nothing overlaps a memset, the host's wait, a launch that is not programmatic, or another launch of a graph.
    enqueue(hurries, waits, waits, ("hurries", {}))
    gpu.cuda.cuStreamSynchronize(gpu.stream)
    enqueue(hurries)
    assert gpu.value() == 5
    enqueue(waits)
    gpu.clear()
    enqueue(hurries, waits)
    graph = gpu.graph_of(hurries, waits)
    for _ in range(2):
        gpu.cuda.cuGraphLaunch(graph, gpu.stream)
    assert gpu.value() == 6

    enqueue(waits, hurries)
    with pytest.raises(Failed, match=r"race between launches: .* kernel waits writes, before griddepcontrol\.wait"):
        gpu.value()


@pytest.mark.parametrize("in_graph", [False, True])
def test_a_programmatic_launch_overlaps_only_the_kernels_just_before_it(in_graph):
    on_mock(child_overlaps_launches, in_graph, gpu="h100")


def child_launches_through_tvm(name):
    import tvm

    from tcsched._tvm import callbacks, codegen

    # TVM's flag takes no value, and is so spelt.
    sizes = ["blockIdx.x", "clusterCtaIdx.x", "threadIdx.x", "tirx.use_programtic_dependent_launch"]
    stub = tvm.tirx.PrimFunc([tvm.tirx.Var("counter", "handle")], tvm.tirx.Evaluate(0))
    functions = tvm.IRModule({name: stub.with_attr(codegen.kernel_attributes(name, sizes))})
    with callbacks.compiling_with(lambda _: MODULE.encode() + b"\0"):
        count = codegen.build_cuda(functions, tvm.target.Target({"kind": "cuda", "arch": "sm_90"}))[name]
        counter = tvm.runtime.tensor(np.zeros(1, "uint32"), tvm.cuda())
        for cluster in (2, 16):
            count(ctypes.c_void_p(counter.data_ptr()), 16, cluster, 1)
    return counter.numpy()[0]


@pytest.mark.slow
def test_tvms_runtime_launches_clusters_programmatically(capfd):
    assert on_mock(child_launches_through_tvm, "waits", gpu="h100") == 16 * (2 + 16)
    with pytest.raises(RuntimeError):  # TVM may abort as it frees its tensors
        on_mock(child_launches_through_tvm, "hurries", gpu="h100")
    assert "race between launches" in capfd.readouterr().err
