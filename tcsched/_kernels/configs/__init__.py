"""From the templates to configs: reading spaces, completing a partial config, and ranking by the cost model."""
