"""Time `wlu evaluate --no-suspects` on a results file beside pycocotools, both from the files."""

import argparse
import contextlib
import io
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import torch

from wlu_mmdet import evaluate
from wlu_mmdet.engine.timing import median_seconds

STOCK = """
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
truth = COCO(labels)
truth.dataset.setdefault("info", {})
job = COCOeval(truth, truth.loadRes(results), "bbox")
job.evaluate(), job.accumulate(), job.summarize()
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results")
    parser.add_argument("labels")
    files = vars(parser.parse_args())
    with tempfile.TemporaryDirectory() as out:
        run = partial(subprocess.run, check=True, capture_output=True)
        options = [*files.values(), "--out", out, "--overwrite", "--no-suspects"]
        script = "import sys; _, results, labels = sys.argv" + STOCK
        pairs: dict = {
            "In Python": [
                partial(evaluate, *files.values(), out=out, overwrite=True, suspects=False),
                partial(exec, STOCK, dict(files)),
            ],
            "As commands": [
                partial(run, [Path(sys.executable).with_name("wlu"), "evaluate", *options]),
                partial(run, [sys.executable, "-c", script, *files.values()]),
            ],
        }
        for name, jobs in pairs.items():
            with contextlib.redirect_stdout(io.StringIO()):
                ours, theirs = median_seconds(jobs, torch.device("cpu"), 1)
            print(f"{name}: {ours:.1f} s against {theirs:.1f} s, a share of {ours / theirs:.2f}")


if __name__ == "__main__":
    main()
