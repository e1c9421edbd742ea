"""From a workload to a config: the tuning log, the strategies, the tuner and its packs."""
