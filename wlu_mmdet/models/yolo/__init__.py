"""Training and decoding for YOLOv3 heads.

These are functions of a head, not methods, so that ``WLUDetector`` can apply them to the stock
head too. A level's anchors are numbered as in MMDetection: by row, then column, then shape.
"""
