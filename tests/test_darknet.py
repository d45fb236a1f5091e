import cv2
import numpy as np
import pytest
import torch
from helpers import scene_options
from mmdet.apis import init_detector

from wlu_mmdet import WLURunner
from wlu_mmdet.cli import main
from wlu_mmdet.workflows.common.configs import copy_config, load_config
from wlu_mmdet.workflows.import_darknet import import_darknet

needs_opencv_4 = pytest.mark.skipif(
    not hasattr(cv2.dnn, "readNetFromDarknet"), reason="OpenCV 5 cannot read Darknet files"
)


def conv(filters, size, activation="leaky", **options):
    options = dict(filters=filters, size=size, stride=1, pad=1, activation=activation) | options
    return "[convolutional]\n" + "".join(f"{key}={value}\n" for key, value in options.items())


def yolo(mask):
    anchors = "anchors = 10,14,  23,27,  37,58,  81,82\nclasses=2\nnum=4\njitter=.3\n"
    return f"{conv(14, 1, 'linear')}[yolo]\nmask = {mask}\n{anchors}"


# Each kind of layer that YOLOv3, -tiny and -SPP have.
CFG = (
    "[net]\nwidth=96\nheight=64\nchannels=3\n# a comment\n"
    + conv(4, 3, batch_normalize=1, stride=2)
    + "[maxpool]\nsize=2\nstride=2\n"
    + conv(4, 3, batch_normalize=1, groups=2)
    + "[shortcut]\nfrom=-2\nactivation=linear\n"
    + "[maxpool]\nsize=2\nstride=2\n[maxpool]\nsize=2\nstride=1\n[maxpool]\nsize=5\nstride=1\n"
    + "[route]\nlayers=-1,-2\n"
    + yolo("2,3")
    + "[route]\nlayers=-3\n[upsample]\nstride=2\n[route]\nlayers = -1, 3\n"
    + yolo("0,1")
)
NUMBERS = (16 + 108) + (16 + 72) + (14 + 14 * 8) + (14 + 14 * 12)


@pytest.fixture
def files(tmp_path):
    values = np.random.default_rng(0).normal(0, 0.2, NUMBERS).astype("<f4")
    values[12:16] = values[136:140] = [0.5, 1, 2, 0.7]  # the variances
    (tmp_path / "m.weights").write_bytes(
        np.array([0, 2, 0, 0, 0], "<i4").tobytes() + values.tobytes()
    )
    (tmp_path / "m.cfg").write_text(CFG)
    (tmp_path / "m.names").write_text("warm\ncool\n")
    return [tmp_path / f"m.{suffix}" for suffix in ("cfg", "weights", "names")]


def imported(files, out):
    import_darknet(*files, out)
    return init_detector(out / "config.py", str(out / "model.pth"), device="cpu")


def assert_agrees_with_opencv(files, out, size):
    model, image = imported(files, out), torch.rand(1, 3, *size)
    net = cv2.dnn.readNetFromDarknet(*map(str, files[:2]))
    net.setInput(image.numpy())
    expected = net.forward([f"conv_{source + 1}" for source in model.backbone.outputs])
    for ours, theirs in zip(model(image)[0], expected, strict=True):
        np.testing.assert_allclose(ours.detach(), theirs, atol=1e-3)


@needs_opencv_4
def test_every_layer_agrees_with_opencv(files, tmp_path):
    assert_agrees_with_opencv(files, tmp_path, (64, 96))


@needs_opencv_4
@pytest.mark.parametrize("name", ["yolo-fastest-1.1", "yolo-fastest-1.1-xl"])
def test_yolo_fastest_agrees_with_opencv(name, real_data, tmp_path):
    folder = real_data("yolo_fastest")
    files = [folder / f"{name}.cfg", folder / f"{name}.weights", folder / "coco.names"]
    assert_agrees_with_opencv(files, tmp_path, (320, 320))


def test_files_as_editors_and_old_darknet_save_them(files, tmp_path):
    expected = imported(files, tmp_path / "clean")
    files[0].write_bytes(b"\xef\xbb\xbf" + CFG.replace("\n", " \r\n").encode())
    files[1].write_bytes(np.array([0, 1, 0, 0], "<i4").tobytes() + files[1].read_bytes()[20:])
    files[2].write_text("\ufeff{{ fileDirname }}\r\n'猫\"\r\n\r\n", encoding="utf-8")
    model = imported(files, tmp_path / "saved")
    torch.testing.assert_close(model.state_dict(), expected.state_dict())
    assert model.cfg.test_dataloader.dataset.metainfo.classes == ("{{ fileDirname }}", "'猫\"")
    assert model.bbox_head.featmap_strides == [8, 4]
    assert model.bbox_head.prior_generator.base_sizes == [
        [(37, 58), (81, 82)],
        [(10, 14), (23, 27)],
    ]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("[upsample]", "[reorg]", r"line \d+: \[reorg\]: this layer is not supported"),
        ("jitter=.3", "scale_x_y=1.05", "scale_x_y=1.05 is not supported"),
        ("groups=2", "dilation=2", "dilation=2 is not supported"),
        ("groups=2", "flipped=1", "flipped=1 is not supported"),
        ("leaky", "hardtan", "activation=hardtan"),
        ("channels=3", "channels=1", "channels=1"),
        ("classes=2", "classes=3", "convolution of 16 filters"),
        ("layers=-3", "layers=-1", "reads a prediction"),
        ("from=-2", "from=0", "different shapes"),
        ("width=96", "", "lacks 'width'"),
        ("groups=2", "groups=1", "holds 520 numbers, but the cfg needs 592"),
    ],
)
def test_what_does_not_fit_is_named(old, new, message, files, tmp_path):
    files[0].write_text(CFG.replace(old, new))
    cfg, weights, names = map(str, files)
    with pytest.raises(SystemExit, match=message):
        main(["import-darknet", cfg, weights, "--names", names, "--out", str(tmp_path / "out")])
    assert not (tmp_path / "out").exists()


def test_the_names_must_fit_and_nothing_is_overwritten(files, tmp_path):
    import_darknet(*files, tmp_path)
    with pytest.raises(FileExistsError, match="--overwrite"):
        import_darknet(*files, tmp_path)
    files[2].write_text("one\n")
    with pytest.raises(ValueError, match="has 1 names, but the cfg has 2 classes"):
        import_darknet(*files, tmp_path, overwrite=True)


def test_the_gaussian_head_trains_on_an_imported_model(files, scenes, tmp_path):
    import_darknet(*files, tmp_path)
    loss = dict(_delete_=True, type="NLLTanhLoss")
    head = dict(type="GaussianYOLOV3Head", loss_xy=loss, loss_wh=dict(loss))
    options = scene_options(scenes) | {"model.bbox_head": head, "train_cfg.max_iters": 2}
    del options["model.bbox_head.num_classes"]
    (tmp_path / "child.py").write_text(
        "_base_ = 'config.py'\nmodel = dict(test_cfg=dict(rescore=dict(type='UncertaintyScore')))"
    )
    cfg = load_config(tmp_path / "child.py", options)
    cfg.work_dir, cfg.load_from = str(tmp_path), str(tmp_path / "model.pth")
    model = WLURunner.from_cfg(copy_config(cfg)).train()
    assert any(conv.weight.any() for conv in model.bbox_head.convs_variance)
