"""What the workloads that are one implicit GEMM share."""

import itertools
import math
from abc import abstractmethod
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from tcsched._workloads.dtypes import is_integer
from tcsched._workloads.epilogue import Domain, Operand, Step, check_limits
from tcsched._workloads.gemm import legality, reference
from tcsched._workloads.gemm.points import allowed_range_at, spread_points
from tcsched._workloads.gemm.tiles import Tiles
from tcsched._workloads.gemm.views import GemmView
from tcsched._workloads.records import Range, TensorSpec, Workload
from tcsched._workloads.sizes import Size

_INT8_SPREAD = 74  # the standard deviation of uniform int8 values


@dataclass(frozen=True, kw_only=True)
class GemmWorkload(Workload):
    """Two operands, one reduction and an epilogue."""

    weight_dtype: str = ""
    epilogue: tuple[Step, ...] = ()

    @property
    @abstractmethod
    def view(self) -> GemmView: ...

    @property
    @abstractmethod
    def operand_shapes(self) -> tuple[tuple[Size, ...], tuple[Size, ...]]: ...

    @property
    @abstractmethod
    def channel_axis(self) -> int:
        """The output's axis along which per-channel tensors run."""

    @property
    @abstractmethod
    def reduction_length(self) -> int:
        """The most multiply-accumulates that go into one output."""

    @abstractmethod
    def accumulators(self, x: np.ndarray, w: np.ndarray) -> np.ndarray:
        """The GEMM alone, from float64 operands. Like the two below, it shares no indexing with the view."""

    @abstractmethod
    def group_of(self, rows: np.ndarray, channels: np.ndarray) -> np.ndarray:
        """Outputs of one group come from one pair of matrices. A row is a flat index over all axes but the channel."""

    @abstractmethod
    def gather_operands(
        self, x: np.ndarray, w: np.ndarray, rows: np.ndarray, channels: np.ndarray
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """For outputs of one group: [row, k] and [channel, k] matrices, whose pairs cover the reduction once."""

    def __post_init__(self) -> None:
        check_limits(self.epilogue)
        super().__post_init__()

    def _spec_keys(self) -> dict[str, object]:
        return super()._spec_keys() | ({"epilogue": "+".join(map(str, self.epilogue))} if self.epilogue else {})

    def _dtype_defaults(self) -> dict[str, str]:
        if is_integer(self.dtype):
            return {"weight_dtype": self.dtype, "accumulate": "int32", "out": self.domains[-1].name.lower()}
        return {"weight_dtype": self.dtype, **super()._dtype_defaults()}

    @property
    def domains(self) -> tuple[Domain, ...]:
        """The running value's domain before each step of the epilogue, and then after the last."""
        first = Domain.INT32 if is_integer(self.dtype) else Domain.FLOAT32
        return tuple(itertools.accumulate(self.epilogue, lambda domain, step: step.domain_after(domain), initial=first))

    @cached_property
    def inputs(self) -> tuple[TensorSpec, ...]:
        """The operands `x` and `w`, then the tensors of the epilogue's steps."""
        x_shape, w_shape = self.operand_shapes
        operands = TensorSpec("x", x_shape, self.dtype), TensorSpec("w", w_shape, self.weight_dtype)
        return (*operands, *(tensor for tensor, _ in self.epilogue_tensors()))

    def epilogue_tensors(self) -> Iterator[tuple[TensorSpec, Operand]]:
        seen: Counter[str] = Counter()
        for step, domain in zip(self.epilogue, self.domains, strict=False):
            if operand := step.operand:
                seen[step.name] += 1
                name = step.name if seen[step.name] == 1 else f"{step.name}{seen[step.name]}"
                shape = (self.output_shape[self.channel_axis],) if operand.per_channel else self.output_shape
                yield TensorSpec(name, shape, operand.dtype(domain, self.out)), operand
                if operand.has_factor:
                    yield TensorSpec(f"{name}_factor", (1,), operand.dtype(domain, self.out)), operand

    def tiles(self, config: Mapping[str, Any]) -> Tiles:
        return Tiles(self.view, config)

    @property
    def operand_dtypes(self) -> tuple[str, str]:
        return self.dtype, self.weight_dtype

    def check_legality(self) -> str | None:
        return legality.check_epilogue(self) or legality.check_output(self) or legality.check_overflow(self)

    def sample_values(
        self, tensor: TensorSpec, shape: int | tuple[int, ...], generator: np.random.Generator, *, exact: bool
    ) -> np.ndarray:
        if tensor.dtype == "int8" or (tensor.dtype == "int32" and tensor.name.endswith("_factor")):
            return generator.integers(-128, 128, shape, dtype=np.int8).astype(tensor.dtype)
        if tensor.dtype == "int32":
            return generator.integers(-20_000, 20_000, shape, dtype=np.int32)
        multipliers = [spec.name for spec, operand in self.epilogue_tensors() if operand.is_multiplier]
        if tensor.name in multipliers:
            # The first brings int32 to about ±40, so that neither saturation nor an activation's flat end hides a bug.
            spread = _INT8_SPREAD**2 * math.sqrt(self.reduction_length)
            typical = 40 / spread if is_integer(self.dtype) and tensor.name == multipliers[0] else 1
            return (typical * generator.uniform(0.5, 1.5, shape)).astype(tensor.dtype)
        if exact:
            reach = 1 if self.accumulate == "float16" else 3  # float16 holds whole numbers only up to 2048
            return generator.integers(-reach, reach + 1, shape, dtype=np.int8).astype(tensor.dtype)
        return generator.standard_normal(shape, dtype=np.float32).astype(tensor.dtype)

    def reference(self, inputs: Sequence[np.ndarray]) -> np.ndarray:
        return reference.reference(self, inputs)

    def allowed_range(self, inputs: Sequence[np.ndarray], *, exact: bool) -> Range:
        return reference.allowed_range(self, inputs, exact=exact)

    def allowed_range_at(self, inputs: Sequence[np.ndarray], points: np.ndarray, *, exact: bool) -> Range:
        return allowed_range_at(self, inputs, points, exact=exact)

    def sample_points(self, side: int, seed: int) -> np.ndarray:
        return spread_points(self, side, seed)
