"""The metrics that a config can use as evaluators."""
