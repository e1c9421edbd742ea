"""The tensors of other frameworks, read through DLPack."""
