"""A calibrated checkpoint serves intervals exactly while they hold."""

import shutil

import numpy as np
import pytest
import torch
from helpers import ROOT, build_model, cfg_options, detect, instances, open_model, run, sample
from mmdet.apis import DetInferencer
from mmengine.fileio import load
from mmengine.structures import InstanceData
from PIL import Image

from wlu_mmdet import Predictor, WLURunner
from wlu_mmdet.apis.fitting.command import calibrate
from wlu_mmdet.cli import main
from wlu_mmdet.engine.configs.files import copy_config, load_config
from wlu_mmdet.engine.safe_loading import load_file
from wlu_mmdet.models import WLUTTAModel
from wlu_mmdet.report.drawing import draw_detections

REORDERED = "test_dataloader.dataset.metainfo.classes=(cool,warm)"


def edited(demo_dir, tmp_path, edit):
    checkpoint = torch.load(demo_dir / "model.pth")
    edit(checkpoint["state_dict"])
    torch.save(checkpoint, tmp_path / "model.pth")
    shutil.copy(demo_dir / "config.py", tmp_path)
    return tmp_path


def test_the_level_changes_without_refitting(demo_dir):
    model = open_model(demo_dir)

    def widths(**coverage):
        model.test_cfg.intervals = coverage
        return detect(model, demo_dir).edge_intervals[0].diff()

    assert (widths(level=0.5) < widths(level=0.9)).all()
    assert (widths(level=0.9) < widths(level=0.9, joint=True)).all()
    with pytest.raises(ValueError, match="need 9999 detections"):
        widths(level=0.9999)


@pytest.mark.parametrize(
    ("option", "value", "cause"),
    [
        ("model.test_cfg.nms.type", "nms", "test_cfg.nms"),
        ("model.test_cfg.rescore", None, "test_cfg.rescore"),
        ("model.test_cfg.conf_thr", 0.2, "test_cfg.conf_thr"),
        ("test_dataloader.dataset.pipeline.1.scale", (160, 160), "resizing"),
        ("test_dataloader.dataset.pipeline.0.imdecode_backend", "pillow", "imdecode_backend"),
        ("model.bbox_head.anchor_generator.base_sizes", [[(30, 30)]], "bbox_head.anchor_generator"),
        ("model.bbox_head.act_cfg", dict(type="ReLU"), "bbox_head.act_cfg"),
        ("model.data_preprocessor.mean", [0, 0, 0], "data_preprocessor.mean"),
        ("model.data_preprocessor.bgr_to_rgb", False, "data_preprocessor.bgr_to_rgb"),
    ],
)
def test_other_settings_get_no_intervals(option, value, cause, demo_dir):
    model = open_model(demo_dir, **{option: value})
    with pytest.warns(UserWarning, match=f"No intervals: {cause} changed"):
        assert "edge_intervals" not in detect(model, demo_dir)


def test_settings_of_training_alone_leave_the_intervals(demo_dir):
    options = {"model.bbox_head.loss_xy.loss_weight": 3, "model.train_cfg.assigner.min_pos_iou": 1}
    assert "edge_intervals" in detect(open_model(demo_dir, **options), demo_dir)


def test_training_images_are_found_inside_any_wrapper_and_as_copies(demo_dir, tmp_path):
    cfg = load_config(demo_dir / "config.py")
    own, calib = cfg.train_dataloader.dataset, cfg.calib_dataloader.dataset
    copied = shutil.copytree(demo_dir / "scenes", tmp_path / "copy")
    leak = dict(
        type="RepeatDataset", times=2, dataset=dict(calib, data_root=str(copied), indices=7)
    )
    cfg.train_dataloader.dataset = dict(type="ConcatDataset", datasets=[own, leak])
    with pytest.raises(ValueError, match=r"^7 calibration images"):
        calibrate(demo_dir / "model.pth", config=cfg, out=tmp_path)


def test_a_change_in_memory_counts_too(demo_dir):
    model = open_model(demo_dir)
    assert "edge_intervals" in detect(model, demo_dir)
    model.test_cfg.nms.iou_threshold = 0.6
    with pytest.warns(UserWarning, match="No intervals"):
        assert "edge_intervals" not in detect(model, demo_dir)


def test_other_weights_get_no_intervals(demo_dir, tmp_path):
    folder = edited(
        demo_dir, tmp_path, lambda state: state["bbox_head.convs_pred.0.bias"].add_(0.01)
    )
    with pytest.warns(UserWarning, match="the weights changed"):
        assert "edge_intervals" not in detect(open_model(folder), demo_dir)


@pytest.mark.parametrize("change", ["step", "batch norm", "load", "submodule", "new head"])
def test_new_weights_drop_the_intervals(change, demo_dir):
    model, images = open_model(demo_dir), torch.randn(2, 3, 64, 96)
    assert "edge_intervals" in detect(model, demo_dir)
    if change == "step":
        model.parse_losses(model.loss(images, [sample()] * 2))[0].backward()
        torch.optim.SGD(model.parameters(), lr=1e-4).step()
    elif change == "batch norm":
        model.train()(images)
    elif change == "load":
        model.load_state_dict(model.state_dict())
    elif change == "submodule":
        model.backbone.load_state_dict(
            {k: v * 1.01 for k, v in model.backbone.state_dict().items()}
        )
    else:
        model.bbox_head.convs_pred[0] = torch.nn.Conv2d(32, 7, 1)
    assert "edge_intervals" not in detect(model.eval(), demo_dir)


def test_a_validation_loss_keeps_the_intervals(demo_dir):
    model = open_model(demo_dir)
    expected = detect(model, demo_dir).edge_intervals
    model(torch.randn(2, 3, 64, 96), [sample()] * 2, mode="loss")
    model.backbone.load_state_dict(model.backbone.state_dict())  # the same weights
    assert torch.equal(detect(model.train().eval(), demo_dir).edge_intervals, expected)


def test_a_fine_tuned_checkpoint_has_no_calibration(demo_dir, tmp_path):
    options = {"train_cfg.max_epochs": 1, "train_dataloader.dataset.indices": 16}
    cfg = copy_config(load_config(demo_dir / "config.py", options))
    cfg.update(work_dir=str(tmp_path), load_from=str(demo_dir / "model.pth"))
    cfg.val_cfg = cfg.val_dataloader = cfg.val_evaluator = None
    WLURunner.from_cfg(cfg).train()
    assert not any(
        "calibration" in key for key in load_file(tmp_path / "epoch_1.pth")["state_dict"]
    )


def test_a_later_format_is_refused(demo_dir, tmp_path):
    folder = edited(demo_dir, tmp_path, lambda state: state["calibration.format_version"].fill_(99))
    with pytest.raises(ValueError, match="has format 99"):
        open_model(folder)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            ["--cfg-options", "calib_dataloader.dataset.indices=3"],
            r"need 9 detections .* give \d\.",
        ),
        (["--cfg-options", "calib_dataloader.dataset.ann_file=train.json"], "are training images"),
        (["--cfg-options", "model.bbox_head.num_classes=3"], "another number of classes"),
        (["--level", "90"], "between 0 and 1"),
        (["--cfg-options", REORDERED], "has 'cool' where the checkpoint has 'warm'"),
        (["--cfg-options", "model.test_cfg.nms.type=mnms"], "Choose from .*'MNMS'"),
        (["--cfg-options", "calib_dataloader.dataset.ann_file=no"], "Point calib_dataloader"),
    ],
)
def test_what_cannot_be_calibrated_writes_nothing(options, message, demo_dir, tmp_path):
    files = [str(demo_dir / name) for name in ("config.py", "model.pth")]
    with pytest.raises(SystemExit, match=message):
        main(["calibrate", *files, "--out", str(tmp_path), *options])
    assert not any(tmp_path.iterdir())


def run_test(demo_dir, tmp_path, test_evaluator):
    cfg = copy_config(load_config(demo_dir / "config.py", {"test_dataloader.dataset.indices": 40}))
    cfg.update(work_dir=str(tmp_path), load_from=str(demo_dir / "model.pth"))
    cfg.test_evaluator = test_evaluator
    return WLURunner.from_cfg(cfg).test()


def test_testing_with_the_classes_in_another_order_is_refused(demo_dir, tmp_path):
    cfg = copy_config(load_config(demo_dir / "config.py"))
    cfg.test_dataloader.dataset.metainfo.classes = ("Cool", "warm")
    cfg.update(work_dir=str(tmp_path), load_from=str(demo_dir / "model.pth"))
    with pytest.raises(ValueError, match=r"checkpoint's order: \('warm', 'cool'\)"):
        WLURunner.from_cfg(cfg).test()


def test_the_chosen_delta_keeps_uncertain_objects_above_the_usual_threshold(demo_dir):
    found = Predictor(demo_dir / "model.pth")(sorted((demo_dir / "scenes/val").iterdir()))
    objects = len(load(demo_dir / "scenes/val.json")["annotations"])
    assert sum((each.scores > 0.3).sum() for each in found) > 0.9 * objects


def test_det_inferencer_keeps_the_intervals(demo_dir):
    inferencer = DetInferencer(str(demo_dir / "config.py"), str(demo_dir / "model.pth"), "cpu")
    results = inferencer(str(demo_dir / "scenes/val/0001.png"), return_datasamples=True)
    assert "edge_intervals" in results["predictions"][0].pred_instances


def test_the_evaluator_reports_coverage(demo_dir, tmp_path):
    evaluator = dict(type="UncertaintyMetric", plot=str(tmp_path / "plot.png"))
    metrics = run_test(demo_dir, tmp_path, test_evaluator=evaluator)
    assert 0.83 < metrics["wlu/coverage"] < 0.97
    assert metrics["wlu/interval_score"] < metrics["wlu/proportional_interval_score"]
    assert metrics["wlu/matched"] == metrics["wlu/matched_small"] + metrics["wlu/matched_medium"]
    assert 0.8 < metrics["wlu/size_coverage"] < 0.98
    assert metrics["wlu/probability_error"] < 0.1
    assert (tmp_path / "plot.png").exists()


def test_show_dir_and_tta_through_the_test_script(demo_dir, tmp_path):
    files = [demo_dir / name for name in ("config.py", "model.pth")]
    options = cfg_options({"test_dataloader.dataset.indices": 2})
    flags = ["--tta", "--show-dir", tmp_path / "shown", "--out", tmp_path / "out.pkl"]
    run(ROOT / "tools" / "test.py", *files, *flags, *options, cwd=tmp_path)
    found = load(tmp_path / "out.pkl")[0]["pred_instances"]
    assert set(found) == {"bboxes", "scores", "labels", "variances", "edge_stds"}

    shown = np.asarray(Image.open(tmp_path / "shown" / "0001.png"))[:, 128:]
    scene = Image.open(demo_dir / "scenes" / "val" / "0001.png")
    found = InstanceData(**found)
    expected = draw_detections(scene, found[found.scores > 0.3], ["warm", "cool"])
    assert np.array_equal(shown, expected)
    assert not np.array_equal(shown, scene)


@pytest.mark.parametrize(
    ("direction", "box", "stds"),
    [
        ("horizontal", [170, 20, 190, 50], [3, 2, 1, 4]),
        ("vertical", [10, 50, 30, 80], [1, 4, 3, 2]),
        ("diagonal", [170, 50, 190, 80], [3, 4, 1, 2]),
    ],
)
def test_tta_flips_the_stds_with_their_edges(direction, box, stds):
    flipped = sample(shape=(100, 200))
    flipped.set_metainfo(dict(flip=True, flip_direction=direction))
    flipped.pred_instances = instances(
        [[10, 20, 30, 50]], [0.9], edge_stds=torch.tensor([[1.0, 2, 3, 4]])
    )
    model = WLUTTAModel(module=build_model(), tta_cfg=dict(nms=dict(type="MNMS")))
    (merged,) = model.merge_preds([[flipped]])
    assert merged.pred_instances.bboxes.tolist() == [box]
    assert merged.pred_instances.edge_stds.tolist() == [stds]


def test_the_chosen_delta_leaves_clear_objects_confident(demo_dir):
    assert detect(open_model(demo_dir), demo_dir).scores[0] > 0.7
