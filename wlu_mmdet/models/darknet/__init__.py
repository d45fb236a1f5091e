"""Darknet's YOLOv3 and YOLOv4 families: reading their files, and running their layers."""
