"""Measuring on other machines' GPUs, through TVM's RPC tracker and its stock servers.

A session uploads tcsched's own trial code, so a kernel is checked beside the GPU, no tensor crosses the network, and
the times come from the same method as local ones.
"""
