"""The producer warpgroup's first three warps, which load Q, K and V. None of them ever waits for another's stage."""

from tvm import tirx

from tcsched._base.sizes import Size, maximum, minimum
from tcsched._cuda.gpus import WARP
from tcsched._kernels.hardware import LINE_BYTES
from tcsched._kernels.templates.attention.block import BlockInfo
from tcsched._kernels.templates.attention.padding import pinned
from tcsched._kernels.templates.attention.warp_specialized.block import SpecializedBlock
from tcsched._kernels.templates.attention.warp_specialized.plan import LINE
from tcsched._kernels.templates.tirx.builder import all_of, cast, divide, total, unsigned
from tcsched._kernels.templates.tirx.pipeline import Pipeline, PipelineState
from tcsched._kernels.templates.tirx.ptx import cp_async, mbarrier, memory, threads
from tcsched._kernels.templates.tirx.ptx.tma import TmaTensor
from tcsched._kernels.templates.tirx.shared_tiles import SwizzledTile
from tcsched._runtime.program import TensorMap
from tcsched._tvm.aliases import PrimExpr
from tcsched._workloads.attention.operands import HEADS_FIRST, Operand
from tcsched._workloads.attention.workload import TOP_LEFT, VECTOR
from tcsched._workloads.gemm.access import VECTOR_BYTES

_CHUNKS = LINE_BYTES // VECTOR_BYTES  # of a line, and so the lanes that copy one together


class Producer:
    def __init__(self, block: SpecializedBlock) -> None:
        self.kernel, self.block, self.plan, workload = block.kernel, block, block.plan, block.plan.workload
        q, k, v = workload.operands
        # No query sees a key beyond this, so TMA gives zeros for those, whatever a cache holds there.
        keys = minimum(q.length, k.length) if workload.causal == TOP_LEFT else k.length
        keys = maximum(keys, 1)  # a model may have none. Nothing is loaded then, but a tensor map cannot be empty
        self._k, self._v = (self._tensor(operand, keys, 1, self.plan.block_n) for operand in (k, v))
        box = workload.group, self.plan.block_m // workload.group
        self._q = self._tensor(q, q.length, *box) if self.plan.has_q_boxes else None

    def initialize(self, readers: int) -> None:
        """The pipelines' mbarriers. `sync_block` must follow."""
        kernel, block = self.kernel, self.block
        with kernel.when(kernel.thread == WARP):
            for tensor in filter(None, (self._q, self._k, self._v)):
                tensor.prefetch_map()
        with kernel.when(kernel.thread == 0):
            block.queries.initialize(1 if self._q else WARP, readers)
            block.keys.initialize(1, readers)
            block.values.initialize(1, readers)
            memory.fence_async_proxy(kernel)  # TMA will signal these barriers

    def produce(self) -> None:
        kernel, block, (_, k, v) = self.kernel, self.block, self.plan.workload.operands
        warp = kernel.let("producer_warp", block.warp - self.plan.consumer_warps)
        with kernel.when(warp == 0):
            self._load_queries()
        with kernel.when(warp == 1):
            self._stream(block.keys, self._k, k)
        with kernel.when(warp == 2):
            self._stream(block.values, self._v, v)

    def _load_queries(self) -> None:
        kernel, block, workload = self.kernel, self.block, self.plan.workload
        state = PipelineState(block.queries, is_producer=True)
        with block.each_tile() as info, block.each_run(info):
            if self._q:
                query, _ = divide(info.first_row, workload.group)
                corner = {"batch": info.batch, "head": info.kv_head * workload.group, "position": query}
                self._fill(state, self._q, workload.head_dim, corner)
            else:
                state.wait()
                self._gather_queries(info)
                mbarrier.arrive(kernel, state.done, True)
                state.advance()

    def _stream(self, pipeline: Pipeline, tensor: TmaTensor, operand: Operand) -> None:
        kernel, state = self.kernel, PipelineState(pipeline, is_producer=True)
        with self.block.each_tile() as info, self.block.each_run(info) as keys:
            trips = kernel.let("trips", keys.end - keys.first)
            with kernel.loop("key_tile", trips) as trip:
                key = (keys.first + trip) * self.plan.block_n
                corner = {"batch": info.batch, "head": info.kv_head, "position": key}
                if not self.plan.workload.key_bounds:
                    self._fill(state, tensor, operand.width, corner)
                    return
                with kernel.when(all_of(info.first_live <= key, key + self.plan.block_n <= info.end_live)):
                    self._fill(state, tensor, operand.width, corner)
                with kernel.otherwise():
                    self._gather_live_keys(info, state, operand, key)

    def _fill(self, state: PipelineState, tensor: TmaTensor, width: int, corner: dict[str, PrimExpr]) -> None:
        """With a box for each line's width of the head. Beyond the head and beyond the sequence, TMA writes zeros."""
        kernel, columns = self.kernel, range(0, width, LINE)
        state.wait()
        with kernel.when(threads.elect_one(kernel)):
            mbarrier.arrive_expecting(kernel, state.done, len(columns) * tensor.box_bytes)
            for index, column in enumerate(columns):
                tensor.load({**corner, "column": column}, state.data + index * tensor.box_bytes, state.done)
        state.advance()

    def _gather_live_keys(self, info: BlockInfo, state: PipelineState, operand: Operand, first_key: PrimExpr) -> None:
        """By cp.async, with zeros for the dead keys. TMA would read those, since a tensor map is made on the host."""
        kernel, tile, step = self.kernel, SwizzledTile(LINE_BYTES), WARP // _CHUNKS
        lane = kernel.let("lane", kernel.thread % WARP)
        line, chunk = divide(lane, _CHUNKS)
        state.wait()
        with kernel.loop("lines", self.plan.block_n // step) as trip:
            own = kernel.let("line", trip * step + line)
            key = kernel.let("key", first_key + own)
            is_live = all_of(info.first_live <= key, key < info.end_live)
            source = kernel.let(
                "source", info.address(operand, info.kv_head, key) + cast(chunk * VECTOR_BYTES, "int64")
            )
            to = kernel.let("to", state.data + tile.offset(own, chunk * VECTOR_BYTES))
            for box, column in enumerate(range(0, operand.width, LINE)):
                left = (operand.width - column) // VECTOR
                skip = tirx.Not(all_of(is_live, left >= _CHUNKS or chunk < left))
                in_box = total([to, box * self.plan.block_n * LINE_BYTES])
                cp_async.copy(kernel, in_box, total([source, 2 * column]), VECTOR_BYTES, skip=skip)
        cp_async.wait_all(kernel)
        memory.fence_async_proxy(kernel)
        threads.sync_warp(kernel)
        mbarrier.arrive(kernel, state.done, lane == 0)
        state.advance()

    def _gather_queries(self, info: BlockInfo) -> None:
        """By cp.async. Each lane works out where one row starts, and then eight lanes copy each line together."""
        kernel, plan, q, tile = self.kernel, self.plan, self.plan.workload.operands[0], SwizzledTile(LINE_BYTES)
        lane = kernel.let("lane", pinned(kernel, kernel.thread) % WARP)
        line, chunk = kernel.let("line", lane // _CHUNKS), kernel.let("chunk", lane % _CHUNKS)
        offset = kernel.let("shared_offset", tile.offset(line, chunk * VECTOR_BYTES))
        with kernel.loop("rows", plan.block_m // WARP) as trip:
            start = kernel.variable("q_row", info.address(q, *info.source_of(trip * WARP + lane)), "int64")
            lines = kernel.let("q_lines", self.block.q.address(self.block.queries.data, trip * WARP))
            for down in range(0, WARP, WARP // _CHUNKS):
                low, high = (threads.shuffle(kernel, unsigned(half), line + down) for half in (start, start >> 32))
                source = cast(high, "int64") << 32 | cast(low, "int64")
                source = kernel.let("q_source", source + cast(chunk * VECTOR_BYTES, "int64"))
                for box, column in enumerate(range(0, q.width, LINE)):
                    to = tile.moved(lines + box * plan.block_m * LINE_BYTES, offset, down, 0)
                    skip = chunk >= (q.width - column) // VECTOR if q.width - column < LINE else None
                    cp_async.copy(kernel, to, total([source, 2 * column]), VECTOR_BYTES, skip=skip)
        cp_async.wait_all(kernel)
        memory.fence_async_proxy(kernel)

    def _tensor(self, operand: Operand, length: Size, heads: int, positions: int) -> TmaTensor:
        """A box has a line for each of these heads, at each of these positions in turn."""
        batch_stride, head_stride, position_stride = operand.strides
        axes = [("head", operand.heads, head_stride, heads), ("position", length, position_stride, positions)]
        if heads == 1 and operand.layout == HEADS_FIRST:
            axes.reverse()
        if operand.batch != 1:
            axes.append(("batch", operand.batch, batch_stride, 1))
        names, dims, strides, box = zip(*axes, strict=True)
        tensor_map = TensorMap(
            tensor=operand.name,
            dtype="float16",
            dims=(operand.width, *dims),
            stride_bytes=tuple(2 * stride for stride in strides),
            box=(LINE, *box),
            swizzle_bytes=LINE_BYTES,
            offset_bytes=2 * operand.offset,
        )
        return TmaTensor(self.kernel, tensor_map, ("column", *names))
