"""Write the fixtures in ``0.2.0/``. Run it in an empty folder, with version 0.2.0 installed."""

import shutil
from pathlib import Path

import onnx
import torch
from wlu_mmdet.data.scenes import write_scenes
from wlu_mmdet.fitting import steps

from wlu_mmdet import Predictor
from wlu_mmdet.cli import main

earlier, out = Path(__file__).with_name("0.1.0"), Path("0.2.0")
for seed, (split, count) in enumerate(dict(train=400, val=40, calib=60).items()):
    write_scenes(Path("work_dirs/demo/scenes"), split, count, seed)
out.mkdir()
scene = shutil.copy(earlier / "scene.png", out)

# Every step is to be frozen, whether it helps here or not.
steps.Search.best_of = lambda self, name, results: next(iter(results))
steps._MIN_BRANCH_GAIN, steps._MIN_HITS = -1, 0

for name, verb in dict(calibrated=["calibrate"], upgraded=["upgrade", "--flip"]).items():
    given = [str(earlier / name / file) for file in ("config.py", "model.pth")]
    main([*verb, *given, "--out", str(out / name)])
    model = str(out / name / "model.pth")
    torch.save(dict(Predictor(model)(scene).items()), out / name / "detections.pth")
    main(["predict", model, str(scene), "--out", name, "--score-thr", "0.1"])
    shutil.copy(f"{name}/predictions.json", out / name)
main(["export", str(out / "calibrated" / "model.pth"), "--out", "model.onnx"])
graph = onnx.load("model.onnx")
for node in graph.graph.node:
    node.doc_string = ""  # which holds the paths of the source files
onnx.save(graph, out / "calibrated" / "model.onnx")
