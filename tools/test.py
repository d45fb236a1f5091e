"""MMDetection's own ``test.py``, with this plugin's components and runner."""

from wlu_mmdet.engine.scripts import run_mmdet_script

if __name__ == "__main__":
    run_mmdet_script("test.py")
