"""Packs: compiled candidates and the code to run them, in one file, for a GPU with no network and no TVM."""
