"""The evaluators that a config can name."""
