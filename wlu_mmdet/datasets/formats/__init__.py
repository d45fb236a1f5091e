"""Parse COCO, Pascal VOC and YOLO label files. Which files, and of which images, is for discovery.

The conversion libraries that we know drop crowd flags or the file's own ids, or guess where we
must refuse. So these readers sit directly on the standard JSON and XML parsers.
"""
