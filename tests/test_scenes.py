"""Scenes are found, and are the unit of every split and every claim."""

import json

import cv2
import numpy as np
import pytest
from simulated import footage, write

from wlu_mmdet import calibrate, evaluate, upgrade
from wlu_mmdet.cli import main
from wlu_mmdet.core.calibration import ensemble
from wlu_mmdet.core.calibration.examples import Examples
from wlu_mmdet.core.scenes import LAYOUT, Appearance, find_scenes
from wlu_mmdet.datasets.images import thumbnail
from wlu_mmdet.datasets.results import read_results
from wlu_mmdet.engine.configs.files import load_config
from wlu_mmdet.engine.data import labelled_images, share_a_scene


@pytest.fixture(autouse=True)
def _short_fits(monkeypatch):
    monkeypatch.setattr(ensemble, "_STEPS", 60)


def assert_in_runs(ids, frames):
    assert (ids.reshape(-1, frames) == ids[::frames, None]).all()
    assert len(set(ids)) == len(ids) // frames


@pytest.mark.parametrize(
    ("name", "count", "speed", "how"),
    [
        ("{scene}/{frame}.jpg", 6, 8, "folders"),
        ("{scene}/{frame}.jpg", 2, 8, "folders"),
        ("day/{scene}/{hash}.jpg", 6, 8, "folders"),
        ("clip{scene}_{frame}.jpg", 6, 8, "numbered names"),
        ("clip{scene}_{frame}_jpg.rf.{hash}.jpg", 6, 8, "numbered names"),
        ("{number:05}.jpg", 6, 4, "numbered names"),
        ("{hash}.jpg", 6, 0, "nearly the same"),
    ],
)
def test_videos_are_found_under_any_names(name, count, speed, how, tmp_path):
    scenes = read_results(*write(tmp_path, "a", count, 12, name=name, speed=speed)).labelled.scenes
    assert_in_runs(scenes.ids, 12)
    assert how in str(scenes)


@pytest.mark.parametrize("name", ["{number:06}.jpg", "IMG_{number}.jpg", "{hash}.jpg"])
def test_numbered_photos_stay_apart(name, tmp_path):
    assert read_results(*write(tmp_path, "a", 300, name=name)).labelled.scenes.total == 300


def test_two_folders_of_photos_are_not_two_scenes(tmp_path):
    labelled = read_results(*write(tmp_path, "a", 200)).labelled
    names = [f"{('day', 'night')[i % 2]}/{i}.jpg" for i in range(200)]
    assert labelled.with_scenes(names).scenes.total == 200
    assert labelled.with_scenes(names, "folder").scenes.total == 2
    assert labelled.with_scenes(names, r"(\d)\.jpg").scenes.total == 10
    with pytest.raises(ValueError, match=r"--scenes cam matches none of the names, such as day/0"):
        labelled.with_scenes(names, "cam")


def test_cameras_are_told_apart_by_their_pixels():
    rng = np.random.default_rng(0)
    views = [cv2.resize(rng.uniform(0, 255, (6, 8, 3)), (160, 120)) for _ in range(7)]
    frames = [
        view * rng.uniform(0.95, 1.05) + rng.normal(0, 9, view.shape)
        for view in views
        for _ in range(9)
    ]
    appearance = Appearance(np.zeros((63, LAYOUT, 4)), np.stack([*map(thumbnail, frames)]))
    assert_in_runs(find_scenes([], appearance).ids, 9)


def test_no_scene_is_in_two_folds(tmp_path):
    examples = Examples.of(read_results(*write(tmp_path, "a", 11, 5, speed=3)).labelled)
    pairs = np.unique([examples.detections.images.numpy() // 5, examples.folds().numpy()], axis=1)
    assert pairs[0].tolist() == list(range(11))
    assert sorted(np.bincount(pairs[1])) == [2, 2, 2, 2, 3]


@pytest.mark.slow
def test_claims_from_a_few_videos_hold_on_others(tmp_path):
    new, held, coverages = write(tmp_path, "new", 300, seed=99, spread=0.4), 0, []
    plain = evaluate(*new, out=tmp_path / "plain", suspects=False)["mAP"]["value"]
    for seed in range(30):
        out = tmp_path / str(seed)
        upgrade(*write(tmp_path, "calib", 10, 12, seed=seed, spread=0.4), out=out)
        fit = json.loads((out / "fit.json").read_text())
        results = evaluate(
            *new, out=out, calibration=out / "calibration.safetensors", suspects=False
        )
        coverages.append(results["intervals"]["groups"][0]["value"])
        held += fit["coverage_range"][0] < coverages[-1] < fit["coverage_range"][1]
        assert (fit["scenes"], fit["images"]) == (10, 120)
        assert fit["gain_range"][0] <= results["mAP"]["value"] - plain + 0.01
    assert held >= 26
    assert np.mean(coverages) == pytest.approx(0.91, abs=0.03)  # three standard errors


@pytest.mark.slow
def test_too_few_scenes_get_no_claim_or_no_intervals(tmp_path, capsys):
    main(["upgrade", *write(tmp_path, "three", 3, 30), "--out", str(tmp_path / "three")])
    printed, fit = capsys.readouterr().out, json.loads((tmp_path / "three/fit.json").read_text())
    assert "are of 3 scenes, found by folders" in printed and "The gain is not stated" in printed
    assert [fit[key] for key in ("coverage_range", "gain", "gain_range")] == [None] * 3

    two = write(tmp_path, "two", 2, 30)
    with pytest.raises(ValueError, match=r"of 2 scenes.*need true positives in 3.*--scenes"):
        calibrate(*two, out=tmp_path / "two")
    assert not (tmp_path / "two").exists()
    assert calibrate(*two, out=tmp_path / "two", scenes=".*").calibrator.coverage_range
    assert evaluate(*two, out=tmp_path / "two")["mAP"]["low"] is None


def test_labels_with_the_summarys_name_are_not_replaced(tmp_path):
    with pytest.raises(ValueError, match="is an input"):
        calibrate(*write(tmp_path, "fit", 5), out=tmp_path, overwrite=True)


def test_five_photos_give_a_wide_range(tmp_path):
    low, high = calibrate(*write(tmp_path, "a", 5), out=tmp_path).calibrator.coverage_range
    assert low < 0.85 and high > 0.96


@pytest.mark.slow
def test_repeating_frames_does_not_narrow_the_interval_of_map(tmp_path):
    def width(stem, **options):
        files = write(tmp_path, "a", 12, 16)
        result = evaluate(*files, out=tmp_path / stem, suspects=False, **options)["mAP"]
        return result["high"] - result["low"]

    assert width("scenes") > 3 * width("frames", scenes=".*")


def dataset_on_disk(folder, *args, **options):
    labels, _ = footage(*args, **options)
    for image in labels["images"]:
        (file := folder / "images" / image["file_name"]).parent.mkdir(parents=True, exist_ok=True)
        cv2.imwrite(str(file), np.full((480, 640), image["id"] % 251, np.uint8))
    (folder / "labels.json").write_text(json.dumps(labels))
    options = ["--images", str(folder / "images"), "--device", "cuda"]
    main(["init", "--train", str(folder / "labels.json"), "--out", str(folder / "a.py"), *options])
    return load_config(folder / "a.py")


@pytest.mark.slow
def test_init_holds_out_whole_scenes(tmp_path, capsys):
    cfg = dataset_on_disk(tmp_path, 30, 14, name="clip{scene}_{frame}.png", speed=5)
    assert "are of 30 scenes, found by numbered names" in capsys.readouterr().out
    train, *others = splits = [labelled_images(cfg, name) for name in ("train", "val", "calib")]
    clips = [
        {split.get_data_info(i)["img_path"].rpartition("_")[0] for i in range(len(split))}
        for split in splits
    ]
    assert sum(map(len, clips)) == 30 and sum(map(len, splits)) == 420
    assert min(map(len, clips)) >= 4
    assert not any(share_a_scene(each, [train], None).any() for each in others)

    for name, part in dict(train=(0, 0.5), val=(0.5, 1)).items():  # a split by image leaks
        cfg[f"{name}_dataloader"].dataset.update(scenes=None, part=part)
    assert share_a_scene(labelled_images(cfg, "val"), [labelled_images(cfg, "train")], None).all()


@pytest.mark.slow
def test_init_holds_out_stretches_of_a_single_video(tmp_path, capsys):
    cfg = dataset_on_disk(tmp_path, 1, 80, name="{frame}.png", speed=2)
    assert "too few to hold out whole scenes" in capsys.readouterr().out
    val = labelled_images(cfg, "val")
    frames = sorted(val.get_data_info(i)["img_id"] - 1 for i in range(len(val)))
    assert len(frames) == 12
    assert_in_runs(np.array(frames) // 4, 4)
