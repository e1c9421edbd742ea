"""A compiled model's file, and the manifest that describes it."""
