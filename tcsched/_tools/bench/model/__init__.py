"""`tcsched bench model.so`: a compiled model's latency, throughput and memory, and the time of each launch."""
