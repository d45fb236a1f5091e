import json
import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from helpers import detect, open_model
from PIL import Image

from wlu_mmdet import Predictor, WLUVisualizer
from wlu_mmdet.cli import main
from wlu_mmdet.datasets.images import read_image


@pytest.fixture
def scene(demo_dir):
    return demo_dir / "scenes" / "val" / "0001.png"


def predict(demo_dir, out, *args):
    main(["predict", str(demo_dir / "model.pth"), *map(str, args), "--out", str(out)])
    return json.loads((out / "predictions.json").read_text(encoding="utf-8"))


def test_the_python_api_equals_mmdetections(demo_dir, scene, device):
    predictor = Predictor(demo_dir / "model.pth", device=device, batch_size=2)
    wide = np.tile(cv2.imread(str(scene)), (1, 2, 1))
    first, other, *copies = predictor([scene, wide, scene, str(scene)])
    expected = detect(open_model(demo_dir), demo_dir)[:3]
    for found in (first, *copies):
        torch.testing.assert_close(
            dict(found[:3].items()), dict(expected.items()), atol=0.02, rtol=0
        )
    torch.testing.assert_close(other.bboxes, predictor(wide).bboxes)
    assert predictor.classes == ("warm", "cool")
    first.bboxes += 1  # they are ordinary tensors


def test_a_folder_as_people_have_them(demo_dir, scene, tmp_path):
    folder = tmp_path / "写真"
    names = ["UP.JPG", "a.jpg", "a.png", "sub/a.jpg"]
    (folder / "sub").mkdir(parents=True)
    for name in [*names, "../a.jpg"]:
        Image.open(scene).save(folder / name)
    (folder / "._a.jpg").write_bytes(b"a Mac's notes")
    (folder / "notes.txt").write_text("not an image")
    (folder / "broken.jpg").write_bytes((folder / "a.jpg").read_bytes()[:1500])
    (folder / "empty.png").touch()

    out = folder / "out"
    for again in ([], ["--overwrite"]):
        with pytest.raises(SystemExit, match=r"(?s)broken\.jpg.*empty\.png"):
            predict(demo_dir, out, folder, tmp_path / "a.jpg", *again)
        results = json.loads((out / "predictions.json").read_text(encoding="utf-8"))
        paths = [*(folder / name for name in names), tmp_path / "a.jpg"]
        assert [image["path"] for image in results["images"]] == list(map(str, paths))
        assert len(results["failed"]) == 2
        assert len(list((out / "pictures").rglob("*.jpg"))) == 5
    with pytest.raises(SystemExit, match="--overwrite"):
        predict(demo_dir, out, folder)


def test_the_json_and_the_candidates_picture(demo_dir, scene, tmp_path):
    results = predict(demo_dir, tmp_path, scene, "--level", 0.8, "--candidates")
    assert results["intervals"] == dict(level=0.8, joint=False)
    expected = Predictor(demo_dir / "model.pth", level=0.8, engine="torch")(scene)
    assert results["images"][0]["detections"][0] == {
        "class": ("warm", "cool")[expected.labels[0]],
        "label": expected.labels[0].item(),
        "score": expected.scores[0].item(),
        "box": expected.bboxes[0].tolist(),
        "edge_stds": expected.edge_stds[0].tolist(),
        "edge_intervals": expected.edge_intervals[0].tolist(),
        "size_intervals": expected.size_intervals[0].tolist(),
        "probability": expected.probabilities[0].item(),
    }
    assert Image.open(tmp_path / "pictures" / "0001.jpg").size == (1606, 800)


def test_video(demo_dir, scene, tmp_path):
    writer = cv2.VideoWriter(
        str(tmp_path / "clip.avi"), cv2.VideoWriter.fourcc(*"MJPG"), 5, (128, 128)
    )
    for _ in range(3):
        writer.write(cv2.imread(str(scene)))
    writer.release()
    results = predict(demo_dir, tmp_path / "out", tmp_path / "clip.avi", "--batch-size", 2)
    assert [image["frame"] for image in results["images"]] == [0, 1, 2]
    assert all(image["detections"] for image in results["images"])
    drawn = cv2.VideoCapture(str(tmp_path / "out" / "pictures" / "clip.mp4"))
    assert (drawn.get(cv2.CAP_PROP_FRAME_COUNT), drawn.get(cv2.CAP_PROP_FPS)) == (3, 5)

    shutil.copy(demo_dir / "config.py", tmp_path / "text.mp4")
    with pytest.raises(SystemExit, match=r"text\.mp4 is not a video"):
        predict(demo_dir, tmp_path / "other", tmp_path / "text.mp4")


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("neck=None", "neck=open('ran', 'w')"),
        ("neck=None", "neck=dict(type='os.mkdir', path='ran')"),
        ("neck=None", "neck={'type': 'os.mkdir', 'path': 'ran'}"),
        ("neck=None", "neck=dict(type='LAD', teacher_config='Darknet')"),
        ("type='Resize'", "type='os.mkdir'"),
        ("\nmodel = ", "\nother = "),
    ],
)
def test_a_checkpoints_config_is_data_not_code(old, new, demo_dir, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    checkpoint = torch.load(demo_dir / "model.pth")
    assert old in checkpoint["meta"]["cfg"]
    checkpoint["meta"]["cfg"] = "open('ran', 'w')\n" + checkpoint["meta"]["cfg"].replace(old, new)
    torch.save(checkpoint, "model.pth")
    with pytest.raises(ValueError, match="--config"):
        Predictor("model.pth")
    assert not (tmp_path / "ran").exists()
    assert Predictor("model.pth", demo_dir / "config.py").model.wlu_plan().calibrator


def test_a_training_checkpoint_predicts_but_has_no_level(demo_dir, scene):
    (checkpoint,) = (demo_dir / "training").glob("*.pth")
    assert "edge_intervals" not in Predictor(checkpoint)(scene)
    with pytest.raises(ValueError, match="wlu calibrate"):
        Predictor(checkpoint, level=0.8)


def test_a_box_outside_the_image_does_not_shrink_the_picture():
    visualizer = WLUVisualizer()
    visualizer.set_image(np.zeros((60, 80, 3), np.uint8))
    visualizer.draw_bboxes(np.array([[-90.0, -90, 200, 200]]))
    assert not visualizer.get_image().any()


@pytest.mark.parametrize("scale", [1 / 255, 257.0])
def test_an_array_on_another_scale_is_refused(scale, demo_dir, scene):
    with pytest.raises(ValueError, match=r"must span 0\.\.255"):
        Predictor(demo_dir / "model.pth")(cv2.imread(str(scene)) * scale)


@pytest.mark.parametrize(
    ("checkpoint", "options", "message"),
    [
        ("config.py", [], r"config\.py is not a checkpoint"),
        ("", [], "is a folder"),
        ("model.onnx", [], "but an ONNX graph"),
        ("model.pth", ["--score-thr", "30"], r"must be in \[0, 1\]"),
        ("model.pth", ["--config", "nothing.py"], "No such file"),
        ("model.pth", ["--out", __file__], "is a file"),
    ],
)
def test_usual_mistakes_get_one_line(checkpoint, options, message, demo_dir, scene, tmp_path):
    out = [] if "--out" in options else ["--out", str(tmp_path)]
    with pytest.raises(SystemExit, match=message):
        main(["predict", str(demo_dir / checkpoint), str(scene), *out, *options])
    assert not any(tmp_path.iterdir())


def test_a_jpeg_with_data_after_its_end_is_whole(scene, tmp_path):
    Image.open(scene).save(tmp_path / "a.jpg")
    (tmp_path / "b.jpg").write_bytes((tmp_path / "a.jpg").read_bytes() + b"a phone's video")
    assert np.array_equal(read_image(tmp_path / "b.jpg"), read_image(tmp_path / "a.jpg"))


def test_odd_files_do_not_stop_the_others(demo_dir, scene, tmp_path, capsys):
    folder = tmp_path / "in"
    folder.mkdir()
    shutil.copy(scene, folder / f"{'長' * 83}.png")
    Image.new("L", (70_000, 400)).save(folder / "huge.png")
    Image.new("RGB", (3000, 1)).save(folder / "thin.png")
    for name in ("phone.heic", "camera.MTS", "raw.nef"):
        (folder / name).write_bytes(b"not decodable")
    with pytest.raises(SystemExit):
        predict(demo_dir, tmp_path / "out", folder)
    results = json.loads((tmp_path / "out" / "predictions.json").read_bytes())
    assert [Path(each["path"]).name for each in results["failed"]] == [
        *("phone.heic", "thin.png", "camera.MTS")
    ]
    assert "too thin" in results["failed"][1]["error"]
    assert [(tmp_path / "out" / each["picture"]).exists() for each in results["images"]] == [1, 1]
    assert "1 .nef" in capsys.readouterr().out


def test_a_4k_video_with_its_candidates(demo_dir, tmp_path):
    codec = cv2.VideoWriter.fourcc(*"MJPG")
    writer = cv2.VideoWriter(str(tmp_path / "4k.avi"), codec, 5, (4096, 400))
    writer.write(np.zeros((400, 4096, 3), np.uint8))
    writer.release()
    (frame,) = predict(demo_dir, tmp_path / "out", tmp_path / "4k.avi", "--candidates")["images"]
    assert cv2.VideoCapture(str(tmp_path / "out" / frame["picture"])).read()[1].shape[1] == 7686


def test_an_interrupted_run_keeps_its_work_and_goes_on(demo_dir, tmp_path, monkeypatch, capsys):
    images = sorted((demo_dir / "scenes" / "val").iterdir())[:5]
    whole = predict(demo_dir, tmp_path / "whole", *images, "--batch-size", 1)
    read = []

    def interrupted_once(path):
        read.append(path)
        if path == images[2] and read.count(path) == 1:
            raise KeyboardInterrupt
        return read_image(path)

    monkeypatch.setattr("wlu_mmdet.datasets.image_pipeline.read_image", interrupted_once)
    capsys.readouterr()
    with pytest.raises(SystemExit, match="130"):
        predict(demo_dir, tmp_path / "out", *images, "--batch-size", 1)
    assert len(capsys.readouterr().err.splitlines()) == 1
    kept = json.loads((tmp_path / "out" / "predictions.json").read_text())
    assert (kept["images"], kept["unfinished"]) == (whole["images"][:2], list(map(str, images[2:])))

    with pytest.raises(SystemExit, match="--overwrite"):
        predict(demo_dir, tmp_path / "out", *images, "--score-thr", 0.9)
    assert predict(demo_dir, tmp_path / "out", *images, "--batch-size", 1) == whole
    assert [read.count(path) for path in images[:3]] == [1, 1, 2]


def test_earlier_pictures_are_neither_input_nor_left_behind(demo_dir, scene, tmp_path):
    for name in ("a.png", "b.png"):
        shutil.copy(scene, tmp_path / name)
    predict(demo_dir, tmp_path / "first", tmp_path)
    assert len(predict(demo_dir, tmp_path / "second", tmp_path)["images"]) == 2

    own = shutil.copy(scene, tmp_path / "first" / "pictures" / "own.png")
    predict(demo_dir, tmp_path / "first", tmp_path / "a.png", "--overwrite")
    assert sorted(file.name[0] for file in own.parent.iterdir()) == ["a", "o"]
    with pytest.raises(SystemExit, match="inputs lie where results go"):
        predict(demo_dir, tmp_path / "first", own.parent, "--overwrite")


@pytest.mark.parametrize(
    ("dtype", "fault", "size"),
    [("uint16", 65535, 1), ("uint16", 65535, 5), ("uint16", 4095, 1), ("float32", np.inf, 1)],
)
def test_a_hot_pixel_leaves_a_deep_image_as_it_is(dtype, fault, size, scene, tmp_path):
    pixels = (4 * cv2.imread(str(scene), cv2.IMREAD_GRAYSCALE).astype(int)).astype(dtype)
    cv2.imwrite(str(tmp_path / "clean.tif"), pixels)
    expected = (pixels - pixels.min()) / np.ptp(pixels) * 255
    np.testing.assert_allclose(read_image(tmp_path / "clean.tif")[..., 1], expected, atol=1e-3)
    pixels[:size, :size], expected[:size, :size] = fault, 255
    cv2.imwrite(str(tmp_path / "hot.tif"), pixels)
    np.testing.assert_allclose(read_image(tmp_path / "hot.tif")[..., 1], expected, atol=1e-3)
