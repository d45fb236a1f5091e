"""Darknet's YOLOv3 family: reading its files, and running its layers."""
