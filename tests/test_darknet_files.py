"""A Darknet file is read as Darknet reads it, or refused with the cause."""

import random
import re

import numpy as np
import pytest
import torch
from darknet_helpers import MODELS, cfg_text, imported, write_model

from wlu_mmdet.apis.import_darknet import import_darknet
from wlu_mmdet.cli import main
from wlu_mmdet.models import DarknetNetwork
from wlu_mmdet.models.darknet.cfg import read_cfg


def test_files_as_editors_and_old_darknet_save_them(tmp_path):
    files = write_model("v3", tmp_path)
    expected = imported(files, tmp_path / "clean")
    text = "# a comment\n" + files[0].read_text().replace("=", " = ")
    files[0].write_bytes(b"\xef\xbb\xbf" + text.replace("\n", " \r\n").encode())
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
    ("name", "old", "new", "message"),
    [
        ("v3", "[upsample]", "[reorg]", r"line \d+: \[reorg\]: this layer is not supported"),
        ("v3", "groups=2", "dilation=2", "dilation=2 is not supported"),
        ("v3", "groups=2", "flipped=1", "flipped=1 is not supported"),
        ("v3", "leaky", "hardtan", "activation=hardtan"),
        ("v3", "channels=3", "channels=4", "channels=4"),
        ("v3", "channels=3", "letter_box=1", "line 1: .*letter_box=1"),
        ("v3", "classes=2", "classes=3", "convolution of 16 filters"),
        ("v3", "layers=-3", "layers=-1", "reads a prediction"),
        ("v3", "from=-2", "from=0", "different shapes"),
        ("v3", "width=96", "", "lacks 'width'"),
        ("v3", "width=96", "width=100", "stride, 8, must divide width=100"),
        ("v3", "num=4", "num=3", "uses anchor 3"),
        ("v3", "groups=2", "groups=1", "holds 712 numbers, but the cfg needs 784"),
        ("v3", "jitter=0.3", "new_coords=1", "logistic 1 x 1 convolution"),
        ("v4", "group_id=1", "group_id=2", "group_id=2 must be below groups=2"),
        ("v4", "1.05", "1,05", "scale_x_y=1,05 must be one number"),
        ("gaussian", "jitter=0.3", "yolo_point=left_top", "yolo_point=left_top is not"),
        ("attention", "[scale_channels]", "[sam]", "different shapes"),
        # Building any of these would take terabytes.
        ("v3", "filters=4\nsize=3", "filters=32768\nsize=32767", "the cfg needs"),
        ("v3", "filters=4", "filters=1000000000000", "must be between 1 and 32768"),
        ("v3", "width=96\nheight=64", "width=32768\nheight=32768", "too many for an image"),
        ("v3", "size=5", "size=30000", "larger than the image"),
    ],
)
def test_what_does_not_fit_is_named(name, old, new, message, tmp_path):
    cfg, weights, names = map(str, files := write_model(name, tmp_path))
    files[0].write_text(files[0].read_text().replace(old, new))
    with pytest.raises(SystemExit, match=message):
        main(["import-darknet", cfg, weights, "--names", names, "--out", str(tmp_path / "out")])
    assert not (tmp_path / "out").exists()


def test_the_names_must_fit_and_nothing_is_overwritten(tmp_path):
    files = write_model("v3", tmp_path)
    import_darknet(*files, tmp_path)
    with pytest.raises(FileExistsError, match="--overwrite"):
        import_darknet(*files, tmp_path)
    files[2].write_text("one\n")
    with pytest.raises(ValueError, match="has 1 names, but the cfg has 2 classes"):
        import_darknet(*files, tmp_path, overwrite=True)


def mutated(rng):
    values = [
        "",
        ",",
        "0",
        "1",
        "2",
        "3",
        "-1",
        "-2",
        "0.5",
        "1,2",
        "nan",
        "inf",
        "1e30",
        "x",
        "猫",
    ]
    lines, others = (cfg_text(rng.choice(list(MODELS.values()))).split("\n") for _ in range(2))
    for _ in range(rng.randint(1, 2)):
        at = rng.randrange(len(lines))
        changed = f"{lines[at].partition('=')[0]}={rng.choice(values)}"
        lines[at : at + 1] = rng.choice(
            [[], [changed], [changed], [lines[at][:-1]], [rng.choice(others), lines[at]]]
        )
    return "\n".join(lines)


def test_a_mutated_cfg_gives_a_network_that_runs_or_a_clear_error(tmp_path):
    rng, path, refusals = random.Random(0), tmp_path / "m.cfg", []
    for _ in range(600):
        path.write_text(mutated(rng), encoding="utf-8")
        try:
            net = read_cfg(path)
        except ValueError as error:
            refusals.append(str(error).removeprefix(str(path)))
            continue
        sources = [level.source for level in net.levels]
        network = DarknetNetwork(net.layers, sources, grey=net.channels == 1).eval()
        width, height = net.size
        assert [output.shape[1:] for output in network(torch.zeros(1, 3, height, width))] == [
            (level.channels, height // level.stride, width // level.stride) for level in net.levels
        ]
        head = net.head
        outputs = head.anchors * (head.classes + (9 if head.gaussian else 5))
        held = sum(value.numel() for value in network.state_dict().values() if value.ndim)
        assert net.numbers == held + sum((level.channels + 1) * outputs for level in net.levels)
    assert 50 < len(refusals) < 550
    assert not [text for text in refusals if not re.fullmatch(r"(, line \d+:| has no) .*\.", text)]
