"""Looking at the kernels that a build would use: `tcsched verify` and `tcsched explain`."""
