"""Boxes, matching, AP and calibration. Nothing here needs MMDetection."""
