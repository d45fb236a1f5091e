"""``calibrate`` and ``upgrade``: fit to a trained detector, or to its results file."""

from .command import calibrate, upgrade

__all__ = ["calibrate", "upgrade"]
