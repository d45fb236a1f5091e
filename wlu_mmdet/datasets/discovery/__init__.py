"""Find a dataset's label files, their images and their splits.

1. ``listing`` lists the dataset's files once.
2. ``index`` and ``pairing`` match a label file to the image with the longest common path suffix.
3. ``manifests`` and ``lists`` read the splits from ``data.yaml`` or from lists of images. Without
   those, ``words`` infers the splits from the names of files and folders.
4. ``layout`` combines these steps, and ``loading`` passes the result to the parsers.
"""

from .loading import read_labels
from .splits import Split, find_splits

__all__ = ["Split", "find_splits", "read_labels"]
