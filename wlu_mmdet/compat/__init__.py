"""Workarounds for torch and the OpenMMLab stack, each with its reason."""
