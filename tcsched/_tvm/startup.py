"""What must happen before TVM is imported to compile or run a model."""

from tcsched._cuda import give_tvm_cuda
from tcsched._versions import require_pinned_tvm


def prepare_tvm() -> None:
    require_pinned_tvm()
    give_tvm_cuda()
