"""Kernel templates. Each schedules an implicit-GEMM view and knows no operator."""
