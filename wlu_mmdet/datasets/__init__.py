"""Datasets: find, read, check and augment labelled images."""
