"""Run a trained detector on labelled images, and fit to it what it lacks."""
