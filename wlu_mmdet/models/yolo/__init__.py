"""Training and decoding for YOLOv3 heads.

These are functions that take a head, not methods, so that ``WLUDetector`` can also apply them to
the stock head. A level's anchors are ordered as in MMDetection: by row, column and anchor shape.

In tensor shapes, B is the batch size, A the number of anchors of one image, S the number of anchor
shapes on all levels, and G the number of ground-truth boxes of one image, after padding.
"""
