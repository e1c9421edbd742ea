"""The `mma` template: mma.sync, ldmatrix and cp.async, from sm_80."""
