"""Write the fixtures in ``0.3.0/``. Run it in an empty folder, with version 0.3.0 installed."""

import json
import shutil
from pathlib import Path

import torch

from wlu_mmdet import Calibrator, Predictor
from wlu_mmdet.cli import main
from wlu_mmdet.core.calibration.selection import StepSelector
from wlu_mmdet.experiments.scenes import write_scenes

earlier, out = Path(__file__).with_name("0.2.0"), Path("0.3.0")
for seed, (split, count) in enumerate(dict(train=400, val=40, calib=100).items()):
    labels = write_scenes(Path("work_dirs/demo/scenes"), split, count, seed)
out.mkdir()
scene = shutil.copy(earlier / "scene.png", out)

# Every step is to be frozen, whether it helps here or not.
StepSelector.choose = lambda self, step, options, **_: list(options)[-("Learnt" in step)]

for name, options in dict(upgraded=["--flip"], two_stage=[]).items():
    given = [str(earlier / name / file) for file in ("config.py", "model.pth")]
    main(["upgrade", *given, *options, "--out", str(out / name)])
    model = str(out / name / "model.pth")
    detections = Predictor(model, engine="torch")(scene)
    torch.save(dict(detections.items()), out / name / "detections.pth")
    main(["predict", model, str(scene), "--out", name, "--score-thr", "0.1"])
    shutil.copy(f"{name}/predictions.json", out / name)

# A calibration.safetensors, from the last model's boxes as a results file.
predictor, results = Predictor(model, engine="torch"), []
for image in json.loads(labels.read_text())["images"]:
    found = predictor(labels.parent / image["file_name"])
    for box, score, label in zip(found.bboxes, found.scores, found.labels, strict=True):
        box = [*box[:2].tolist(), *(box[2:] - box[:2]).tolist()]
        ids = dict(image_id=image["id"], category_id=int(label) + 1)
        results.append(dict(ids, bbox=box, score=float(score)))
Path("results.json").write_text(json.dumps(results))
main(["upgrade", "results.json", str(labels), "--out", str(out / "results")])
given = (detections.bboxes, detections.scores, detections.labels + 1, (128, 128))
calibrator = Calibrator.load(out / "results" / "calibration.safetensors")
result, thresholds = calibrator(*given), calibrator.thresholds(recall=0.3)
columns = {k: v for k, v in result.columns().items() if torch.is_tensor(v)}
torch.save(dict(given=given, result=columns, thresholds=thresholds), out / "results" / "call.pth")
