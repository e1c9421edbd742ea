"""Errors, files, text, dtypes and sizes. Nothing here knows a kernel or a model."""
