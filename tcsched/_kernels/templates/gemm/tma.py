"""Which tensors TMA can move, and as what tensor map."""

from dataclasses import dataclass

from tcsched._base.sizes import Size, known_factor, product
from tcsched._runtime.program import TensorMap
from tcsched._workloads.gemm.access import VECTOR_BYTES, Access, Role


@dataclass(frozen=True)
class TmaLayout:
    """A tensor that is a plain matrix, or a batch of them."""

    access: Access
    inner: Role
    outer: Role

    @property
    def roles(self) -> tuple[Role, ...]:
        """The map's dimensions, innermost first and by rising stride, as the driver documents them."""
        others = [self.outer, Role.BATCH] if self.access.varies_with(Role.BATCH) else [self.outer]
        return self.inner, *sorted(others, key=lambda role: known_factor(self._stride_bytes(role)))

    def tensor_map(self, line_bytes: int, lines: int) -> TensorMap:
        """A map whose box is `lines` lines, swizzled over their whole width."""
        box = {self.inner: line_bytes // self.access.itemsize, self.outer: lines, Role.BATCH: 1}
        return TensorMap(
            tensor=self.access.tensor.name,
            dtype=self.access.tensor.dtype,
            dims=tuple(map(self._extent, self.roles)),
            stride_bytes=tuple(map(self._stride_bytes, self.roles[1:])),
            box=tuple(box[role] for role in self.roles),
            swizzle_bytes=line_bytes,
            offset_bytes=self.access.origin[0] * self.access.itemsize,
        )

    def _extent(self, role: Role) -> Size:
        return product(sub_axis.extent for sub_axis in self.access.sub_axes[role])

    def _stride_bytes(self, role: Role) -> Size:
        # A single line has no stride of its own, and any valid one will do.
        return (self.access.stride(role) or self._extent(self.inner)) * self.access.itemsize


def is_plain(access: Access, roles: tuple[Role, Role]) -> bool:
    return not access.bounds and all(access.stride(role) is not None for role in (Role.BATCH, *roles))


def check_tma(access: Access, roles: tuple[Role, Role]) -> str | None:
    """Why TMA cannot move this tensor, whose matrices are indexed by `roles`."""
    name = access.tensor.name
    inner = next((role for role in roles if access.is_contiguous_along(role)), None)
    if inner is None or access.origin[0] or not is_plain(access, roles):
        return f"{name} is not laid out as plain matrices, which TMA needs."
    if (aligned := access.vector_length(inner) * access.itemsize) < VECTOR_BYTES:
        return f"the pitch of {name} is a multiple of {aligned} bytes only, and TMA needs {VECTOR_BYTES}."
    return None


def tma_layout(access: Access, roles: tuple[Role, Role]) -> TmaLayout:
    return TmaLayout(access, *(roles if access.is_contiguous_along(roles[0]) else roles[::-1]))
