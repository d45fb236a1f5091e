"""Read and run Darknet models of the YOLOv3 and YOLOv4 families."""
