"""Parse COCO, Pascal VOC and YOLO label files. The ``discovery`` package finds the files.

The conversion libraries that we know drop crowd flags or the file's ids, or guess when labels are
ambiguous. These readers therefore use the standard JSON and XML parsers directly.
"""
