"""The kernel record, and the devices that run it. No TVM."""
