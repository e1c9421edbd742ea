"""What the GEMM templates share. Each schedules an implicit-GEMM view, and knows no operator."""
