"""From a config to a kernel: the templates, their cost and spaces, and NVRTC."""
