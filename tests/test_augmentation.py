"""The fused training augmentation, against the stock transforms that it replaces."""

import copy

import cv2
import numpy as np
import pytest
import torch
from helpers import load_config, scene_options
from mmcv.transforms import Compose
from mmdet.datasets.transforms import PhotoMetricDistortion
from mmdet.registry import TRANSFORMS
from mmdet.structures.bbox import HorizontalBoxes
from mmengine.dataset import pseudo_collate
from scipy.stats import ks_2samp

from wlu_mmdet import WLURunner
from wlu_mmdet.datasets.augmentation import FusedAugmentation, fuse_augmentation
from wlu_mmdet.datasets.pipelines import innermost

pytestmark = pytest.mark.slow

BOXES = {
    "none": [],
    "one large": [[10, 8, 100, 70]],
    "two large": [[10, 8, 100, 70], [20, 5, 115, 75]],
    "several small": [[2, 2, 20, 15], [50, 30, 70, 50], [90, 50, 118, 78], [30, 60, 45, 75]],
}


def pipelines(size=96, without=()):
    """Return the paper's augmentation as stock transforms, and fused."""
    steps = load_config("yolo_wlu_d53_416").train_pipeline
    steps[4].scale = steps[7].size = (size, size)
    steps[2].mean = (30, 90, 160)
    built = [TRANSFORMS.build(step) for step in steps[2:] if step.type not in without]
    (fused,) = fuse_augmentation(built)
    return Compose(built), fused


def loaded(boxes, image=None):
    if image is None:
        noise = np.random.default_rng(0).integers(256, size=(5, 8, 3), dtype=np.uint8)
        image = cv2.resize(noise, (120, 80), interpolation=cv2.INTER_CUBIC)
    return dict(
        img=image.copy(),
        img_shape=image.shape[:2],
        gt_bboxes=HorizontalBoxes(torch.tensor(boxes).reshape(-1, 4).float()),
        gt_bboxes_labels=np.arange(len(boxes)),
        gt_ignore_flags=np.arange(len(boxes)) == 3,
    )


def figures(packed):
    sample, pixels = packed["data_samples"], packed["inputs"].float().clamp(0, 255).round()
    boxes = sample.gt_instances.bboxes.tensor
    first = boxes[0] if len(boxes) else torch.zeros(4)
    filled = (pixels.amax(dim=0) > 0).float()
    return dict(
        scale_x=sample.scale_factor[0],
        width=filled.amax(dim=0).sum(),
        height=filled.amax(dim=1).sum(),
        flipped=sample.flip,
        kept=(2**sample.gt_instances.labels).sum(),
        ignored=len(sample.ignored_instances),
        **{f"edge {i}": edge for i, edge in enumerate((first / 4).round())},
        **{f"mean {i}": mean for i, mean in enumerate(pixels.mean(dim=(1, 2)))},
        saturation=(pixels.amax(dim=0) - pixels.amin(dim=0)).mean(),
    )


@pytest.mark.parametrize("boxes", BOXES.values(), ids=BOXES)
def test_crops_boxes_and_colours_have_the_stock_distribution(boxes):
    np.random.seed(0)
    stock, fused = ([figures(each(loaded(boxes))) for _ in range(600)] for each in pipelines())
    for name in stock[0]:
        samples = ([float(row[name]) for row in rows] for rows in (stock, fused))
        assert ks_2samp(*samples, method="asymp").pvalue > 1e-3, name


@pytest.mark.parametrize("size", [64, 200])
def test_without_a_crop_the_same_seed_gives_the_stock_sample(size):
    differences, both = [], pipelines(size, without=["MinIoURandomCrop"])
    for seed in range(60):
        results = []
        for pipeline in both:
            np.random.seed(seed)
            results.append(pipeline(loaded(BOXES["several small"])))
        stock, fused = results
        assert fused["inputs"].dtype == torch.uint8
        assert fused["data_samples"].metainfo == stock["data_samples"].metainfo
        boxes = (each["data_samples"].gt_instances.bboxes.tensor for each in results)
        torch.testing.assert_close(*boxes, atol=0.51, rtol=0)
        differences.append((fused["inputs"] - stock["inputs"].clamp(0, 255)).abs().mean())
    assert np.mean(differences) < 1.5
    assert np.max(differences) < 5


def test_training_does_not_clip_a_bright_image(scenes, tmp_path):
    """What the network sees is compared, for the same seeds, with the stock transforms."""
    seen = []
    for fuse in (False, True):
        cfg = load_config("yolo_wlu_tiny_demo", **scene_options(scenes), work_dir=str(tmp_path))
        steps = cfg.train_dataloader.dataset.pipeline
        steps.insert(-1, dict(type="PhotoMetricDistortion"))
        cfg.train_dataloader.dataset.fuse_transforms = fuse
        runner = WLURunner.from_cfg(cfg)
        dataset = runner.train_dataloader.dataset
        dataset.pipeline.transforms.insert(1, lambda x: dict(x, img=x["img"] // 3 + 165))
        np.random.seed(0)
        batch = pseudo_collate([dataset[row % 16] for row in range(64)])
        assert {image.dtype for image in batch["inputs"]} == {
            torch.uint8 if fuse else torch.float32
        }
        seen.append(runner.model.data_preprocessor(batch, True)["inputs"] * 64 + 128)
    assert (seen[0] > 265).float().mean() > 0.01
    assert (seen[0] - seen[1]).abs().mean(dim=(1, 2, 3)).max() < 1.5


def test_boxes_stay_on_their_objects():
    image = np.zeros((80, 120, 3), np.uint8)
    image[20:50, 30:90] = 255
    _, fused = pipelines(160, without=["PhotoMetricDistortion"])
    np.random.seed(0)
    for _ in range(200):
        packed = fused(loaded([[30, 20, 90, 50]], image))
        rows, columns = (packed["inputs"].amin(dim=0) > 127).nonzero().T
        drawn = torch.stack([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1])
        (box,) = packed["data_samples"].gt_instances.bboxes.tensor
        torch.testing.assert_close(box, drawn.float(), atol=0.6, rtol=0)


def test_a_deep_image_goes_through_the_stock_transforms():
    image, results = np.full((80, 120, 3), 0.5, np.float32), []
    for pipeline in pipelines():
        np.random.seed(1)
        results.append(pipeline(loaded(BOXES["one large"], image))["inputs"])
    assert torch.equal(*results)


def test_a_users_own_transform_runs_as_written():
    class Own(PhotoMetricDistortion):
        pass

    steps = pipelines()[0].transforms
    steps[4] = Own()
    assert fuse_augmentation(steps) == steps
    steps = pipelines()[0].transforms
    steps.insert(2, copy.copy)
    *before, fused = fuse_augmentation(steps)
    assert before == steps[:3]
    assert (fused.crop, fused.resize) == (None, steps[3])


@pytest.mark.parametrize(
    "name",
    ["yolo_wlu_d53_416", "yolov3_d53_416", "yolo_wlu_mobilenetv2_416", "yolo_wlu_mobilenetv2_bccd"],
)
def test_a_worker_hands_over_what_the_main_process_would_load(name, scenes):
    settings = load_config(name).train_dataloader
    places = dict(data_root=str(scenes), ann_file="train.json", data_prefix=dict(img=""))
    innermost(settings).update(places, metainfo=dict(classes=("warm", "cool")))
    settings.update(batch_size=3, worker_init_fn=dict(type=seed_worker))
    batches = []
    for workers in (0, 1):
        seed_worker()
        loader = WLURunner.build_dataloader(dict(settings, num_workers=workers), seed=0)
        batches.append(next(iter(loader)))
    dataset = getattr(loader.dataset, "dataset", loader.dataset)
    assert type(dataset.pipeline.transforms[-1]) is FusedAugmentation
    assert type(batches[1]) is dict
    torch.testing.assert_close(batches[1]["inputs"], batches[0]["inputs"])
    assert annotations(batches[1]) == annotations(batches[0])


def seed_worker(*_):
    np.random.seed(0)


def annotations(batch):
    return [
        (each.metainfo, each.gt_instances.bboxes.tensor.tolist(), each.gt_instances.labels.tolist())
        for each in batch["data_samples"]
    ]
