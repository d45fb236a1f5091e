"""MMDetection's own ``train.py``, with this plugin's components registered."""

import runpy
from pathlib import Path

import wlu_mmdet  # noqa: F401  (first, for its advice when mmcv is missing)

if __name__ == "__main__":
    import mmdet

    script = Path(mmdet.__file__).parent / ".mim" / "tools" / "train.py"
    runpy.run_path(str(script), run_name="__main__")
