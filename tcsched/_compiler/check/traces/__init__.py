"""Running a source model so that it gives its layers' results, and rounds as `--cast float16` would where asked."""
