"""Learnt scores, probabilities and intervals: the features, the fit, and ``Calibrator``."""
