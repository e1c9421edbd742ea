"""A table of kernels, described by what they ask of the hardware. The physics knows no template and no operator."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace

import numpy as np


def _zero() -> np.ndarray:
    return np.zeros(())


@dataclass(frozen=True)
class Kernels:
    """Every field has one column for each kernel. Those marked as pairs have two rows: for A, then for B."""

    batch: np.ndarray
    extent: np.ndarray  # pair: rows, columns
    depth: np.ndarray
    itemsize: np.ndarray
    operand_bytes: np.ndarray  # pair: distinct bytes, which for a convolution are fewer than the GEMM reads
    cold_share: np.ndarray  # of those, how much is not in L2 at the launch
    accumulator_bytes: np.ndarray  # of one element
    output_bytes: np.ndarray  # of one output
    residual_bytes: np.ndarray  # that the epilogue reads for one output
    output_instructions: np.ndarray  # spent on one output

    tile: np.ndarray  # pair
    block_k: np.ndarray
    warps: np.ndarray  # pair
    stages: np.ndarray
    split_k: np.ndarray
    shared_bytes: np.ndarray
    fragment: np.ndarray  # pair: the rows and columns that a warp loads and multiplies at a time
    group_rows: np.ndarray  # blocks walk down this many rows of tiles before they move to the next column

    vector_bytes: np.ndarray  # pair: the width of one load
    run_bytes: np.ndarray  # pair: how much of a tile lies together in global memory, up to a cache line
    is_async: np.ndarray  # pair: 0 if the values pass through registers
    is_gathered: np.ndarray  # pair: 1 if addresses take more than one add, as a padded convolution's do
    multicast: np.ndarray  # pair: how many blocks of a cluster one load serves

    peak_macs_per_s: np.ndarray  # of the whole GPU, with this kernel's instruction
    barriers: np.ndarray  # for each K tile
    fragment_passes: np.ndarray  # shared-memory cycles that an operand's read takes, where 1 is free of conflicts

    # Those below are 0 unless they are given.
    a_instructions: np.ndarray = field(default_factory=_zero)  # for an element of A that warps compute, not load
    a_specials: np.ndarray = field(default_factory=_zero)  # those of them that the SFU runs, where MMAs overlap them
    b_saved_share: np.ndarray = field(default_factory=_zero)  # of B's bytes, by its being packed
    b_instructions: np.ndarray = field(default_factory=_zero)  # for each element of a packed B that a warp widens
    mma_wait_share: np.ndarray = field(default_factory=_zero)  # of a K tile's MMAs, that a warp which computes A awaits
    stages_output: np.ndarray = field(default_factory=_zero)  # 1 if the output passes through shared memory
    is_persistent: np.ndarray = field(default_factory=_zero)  # 1 if an SM's one block takes tile after tile
    has_producer: np.ndarray = field(default_factory=_zero)  # 1 if other warps fill the stages, mostly by TMA
    shared_mma_rows: np.ndarray = field(default_factory=_zero)  # of an MMA that reads shared memory itself
    output_specials: np.ndarray = field(default_factory=_zero)  # instructions of one output that the SFU runs
    input_registers: np.ndarray = field(default_factory=_zero)  # that hold a bias or residual through the main loop
    has_launch_bounds: np.ndarray = field(default_factory=_zero)  # 1 if ptxas is asked for the modelled occupancy
    inputs_from_l2: np.ndarray = field(default_factory=_zero)  # 1 if the epilogue loads prefetched inputs
    inputs_from_dram: np.ndarray = field(default_factory=_zero)  # 1 if it loads some that were not
    store_rounds: np.ndarray = field(default_factory=_zero)  # how often a warp hands a staging buffer to TMA
    overlaps_epilogue: np.ndarray = field(default_factory=_zero)  # 1 if an epilogue runs beside the next tile's MMAs
    has_tensor_memory: np.ndarray = field(default_factory=_zero)  # 1 if the accumulator lies there, not in registers
    reduction_rounds: np.ndarray = field(default_factory=_zero)  # of loads, if a tile's last block adds its parts
    wasted_rows: np.ndarray = field(default_factory=_zero)  # more than the extent, in tiles that are boxes of pixels
    has_cluster: np.ndarray = field(default_factory=_zero)  # 1 if blocks start in twos, whose tiles lie in a column
    has_second_block: np.ndarray = field(default_factory=_zero)  # 1 if an SM has two persistent blocks
    is_paired: np.ndarray = field(default_factory=_zero)  # 1 if two SMs share each MMA, and each holds half of B
    extra_launches: np.ndarray = field(default_factory=_zero)  # for elementwise work before or after the GEMM
    extra_bytes: np.ndarray = field(default_factory=_zero)  # that those launches move through L2
    extra_dram_bytes: np.ndarray = field(default_factory=_zero)  # and through DRAM
    extra_l2_trips: np.ndarray = field(default_factory=_zero)  # that a block waits for, where it does such work itself

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if value.ndim == 0:
                object.__setattr__(self, name, filled(value, self.batch.shape))

    def __len__(self) -> int:
        return len(self.batch)

    @functools.cached_property
    def tiles(self) -> np.ndarray:
        """A pair: how many cover the rows, and the columns."""
        together = np.stack([1 + self.has_cluster, np.ones(len(self))])
        covered = self.extent + np.stack([self.wasted_rows, np.zeros(len(self))])
        return np.ceil(covered / self.tile / together) * together

    @functools.cached_property
    def blocks(self) -> np.ndarray:
        return self.batch * self.tiles.prod(axis=0) * self.split_k

    @functools.cached_property
    def steps(self) -> np.ndarray:
        """The K tiles of one block."""
        return np.ceil(np.ceil(self.depth / self.block_k) / self.split_k)

    @functools.cached_property
    def warp_count(self) -> np.ndarray:
        return self.warps.prod(axis=0)

    @functools.cached_property
    def outputs(self) -> np.ndarray:
        return self.batch * self.extent.prod(axis=0)

    @functools.cached_property
    def is_loaded(self) -> np.ndarray:
        """A pair: the share of the operand's tile that a block loads from memory."""
        return np.stack([self.a_instructions == 0, (1 - self.is_paired / 2) * (1 - self.b_saved_share)])

    @functools.cached_property
    def tiles_ahead(self) -> np.ndarray:
        """Loads run ahead by the stages that are not being read, or by one if they pass through registers."""
        return np.where(self.is_async.all(axis=0), self.stages - 1, np.minimum(self.stages - 1, 1))

    def take(self, columns: np.ndarray) -> "Kernels":
        return Kernels(*(getattr(self, trait.name)[..., columns] for trait in fields(self)))

    def with_values(self, **values: object) -> "Kernels":
        """A copy in which these fields are replaced; one value stands for every kernel."""
        shapes = {name: getattr(self, name).shape for name in values}
        return replace(self, **{name: filled(value, shapes[name]) for name, value in values.items()})

    @staticmethod
    def joined(tables: Sequence["Kernels"]) -> "Kernels":
        names = (trait.name for trait in fields(Kernels))
        return Kernels(*(np.concatenate([getattr(table, name) for table in tables], axis=-1) for name in names))


def filled(value: object, shape: tuple[int, ...]) -> np.ndarray:
    return np.broadcast_to(np.asarray(value, float), shape)
