"""Find a dataset's label files, their images and their splits.

The files are listed once (``listing``). A label finds its image by the longest matching end of its
path (``index``, ``pairing``). Splits come from lists (``manifests``, ``lists``), or else from names
(``words``). ``layout`` joins those steps, and ``loading`` hands the result to the parsers.
"""

from .loading import read_labels
from .splits import Split, find_splits

__all__ = ["Split", "find_splits", "read_labels"]
