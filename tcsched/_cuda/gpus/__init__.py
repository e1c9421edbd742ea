"""The hardware table, and the ways to name a GPU."""

from tcsched._cuda.gpus.names import describe_device, describe_local, is_named, resolve_gpu, stored_gpu, table_name
from tcsched._cuda.gpus.table import (
    GPUS,
    MAX_GRID_X,
    MAX_REGISTERS_PER_THREAD,
    MAX_THREADS_PER_BLOCK,
    OLDEST_CAPABILITY,
    REGISTERS_PER_SM,
    WARP,
    Gpu,
)
