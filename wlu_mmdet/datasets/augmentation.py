"""YOLOv3's stock training augmentation, done in one pass on 8-bit pixels."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np
from mmcv.image import rescale_size
from mmcv.transforms import Compose, RandomResize
from mmdet.datasets.transforms import (
    Expand,
    MinIoURandomCrop,
    PackDetInputs,
    Pad,
    PhotoMetricDistortion,
    RandomFlip,
    Resize,
)
from mmdet.structures.bbox import HorizontalBoxes
from torch import from_numpy

_CROP_TRIES = 50  # for each minimum IoU, as in MinIoURandomCrop
_FLIP_CODES = dict(horizontal=1, vertical=0, diagonal=-1)  # OpenCV's
_OTHER_TARGETS = {"gt_masks", "gt_seg_map", "gt_keypoints", "gt_instances_ids", "proposals"}


def fuse_augmentation(transforms: Sequence[Callable], defer_gain: bool = False) -> list[Callable]:
    """Replace the stock transforms at the end of a pipeline with one :class:`FusedAugmentation`.

    Only the exact stock classes are replaced, in their usual order. A subclass or any other
    transform runs as it is, and so do all transforms before it.

    Args:
        transforms: The built transforms of a pipeline.
        defer_gain: See :class:`FusedAugmentation`.

    Returns:
        The new list. It is unchanged if it has no expansion, crop or colour distortion to fuse.
    """
    rest, stages = list(transforms), {}
    for name, accepts in reversed(_STAGES.items()):
        stages[name] = rest.pop() if rest and accepts(rest[-1]) else None
    if stages["pack"] and any(stages[name] for name in ("expand", "crop", "distort")):
        return [*rest, FusedAugmentation(**stages, defer_gain=defer_gain)]  # type: ignore
    return list(transforms)


def _is_plain_resize(step: Any) -> bool:
    resize = step.resize if type(step) is RandomResize else step
    return (
        type(resize) is Resize
        and bool(step.scale)
        and (resize.backend, resize.interpolation) == ("cv2", "bilinear")
        and resize.clip_object_border
    )


def _is_plain_pad(step: Any) -> bool:
    fixed_size = type(step) is Pad and step.size and not step.pad_to_square
    return bool(fixed_size and step.padding_mode == "constant" and step.pad_val.get("img") == 0)


_STAGES: dict[str, Callable[[Any], bool]] = dict(
    expand=lambda step: type(step) is Expand,
    crop=lambda step: type(step) is MinIoURandomCrop and step.bbox_clip_border,
    resize=_is_plain_resize,
    flip=lambda step: type(step) is RandomFlip,
    distort=lambda step: type(step) is PhotoMetricDistortion,
    pad=_is_plain_pad,
    pack=lambda step: type(step) is PackDetInputs and "homography_matrix" not in step.meta_keys,
)


@dataclass
class FusedAugmentation:
    """Apply up to seven stock transforms at once. Their random draws keep their distribution.

    The expansion and the crop only choose a window, which may extend beyond the image. The visible
    part of the image is then resized straight into the output, so no canvas is built.

    ``PhotoMetricDistortion`` returns floats that may exceed 255. In 8 bits those are clipped, which
    wipes out bright images. So with ``defer_gain``, a factor over 1 is left to :func:`apply_gain`.

    Samples with masks, or whose image is not 8-bit colour, go through the stock transforms.
    """

    expand: Expand | None
    crop: MinIoURandomCrop | None
    resize: Resize | RandomResize | None
    flip: RandomFlip | None
    distort: PhotoMetricDistortion | None
    pad: Pad | None
    pack: PackDetInputs
    defer_gain: bool = False

    def __call__(self, results: dict) -> dict:
        image = results["img"]
        if (
            image.dtype != np.uint8
            or image.shape[2:] != (3,)
            or type(results.get("gt_bboxes")) is not HorizontalBoxes
            or _OTHER_TARGETS & results.keys()
        ):
            return Compose([step for step in vars(self).values() if callable(step)])(results)

        window, boxes = self._choose_window(results)
        size = self._choose_size(results, window[2:] - window[:2])

        # The visible part of the image (`source`) fills whole pixels of the output (`target`).
        # The boxes follow that rounding, so they stay exactly on their objects.
        source = window.clip(0, image.shape[1::-1] * 2)
        scale = np.tile(size / (window[2:] - window[:2]), 2)
        target = ((source - np.tile(window[:2], 2)) * scale).round().astype(int)
        scale = np.tile((target[2:] - target[:2]) / (source[2:] - source[:2]).clip(min=1), 2)
        boxes = (boxes - np.tile(source[:2], 2)) * scale + np.tile(target[:2], 2)
        boxes = boxes.clip(0, np.tile(size, 2)) if self.resize else boxes

        direction = self.flip._choose_direction() if self.flip else None
        if self.flip:
            results.update(flip=direction is not None, flip_direction=direction)
        if direction:
            boxes, target = _flipped(boxes, size, direction), _flipped(target, size, direction)

        visible = image[source[1] : source[3], source[0] : source[2]]
        recolour, gain = cv2.split, 1.0
        if self.distort:
            recolour, gain = random_colour_change(self.distort, self.defer_gain)
        pixels = self._render(visible, target, size, direction, recolour)
        del results["img"]
        results["gt_bboxes"] = type(results["gt_bboxes"])(boxes.astype(np.float32))
        results["img_shape"] = pixels.shape[1:]
        if self.pad:
            results["pad_shape"] = (*pixels.shape[1:], 3)
        packed = self.pack(results)
        if gain != 1:
            packed["data_samples"].set_metainfo(dict(gain=gain))
        return dict(inputs=from_numpy(pixels), **packed)

    def _choose_window(self, results: dict) -> tuple[np.ndarray, np.ndarray]:
        """Expand and crop. Return the (4,) window and its (N, 4) boxes, in the image's pixels."""
        height, width = results["img"].shape[:2]
        window, boxes = np.array([0, 0, width, height]), results["gt_bboxes"].tensor.numpy()
        if self.expand and self.expand._random_prob() <= self.expand.prob:
            ratio = self.expand._random_ratio()
            left, top = self.expand._random_left_top(ratio, height, width)
            window = np.array([-left, -top, int(width * ratio) - left, int(height * ratio) - top])
        if not self.crop:
            return window, boxes
        origin = np.tile(window[:2], 2)
        if chosen := choose_crop(self.crop, boxes - origin, *(window[2:] - window[:2])):
            window, kept = chosen[0] + origin, chosen[1]
            boxes = boxes[kept].clip(np.tile(window[:2], 2), np.tile(window[2:], 2))
            for key in results.keys() & {"gt_bboxes_labels", "gt_ignore_flags"}:
                results[key] = results[key][kept]
        return window, boxes

    def _choose_size(self, results: dict, window_size: np.ndarray) -> np.ndarray:
        """Return the (2,) width and height of the resized window."""
        if not self.resize:
            return window_size
        if isinstance(self.resize, RandomResize):
            scale, keep_ratio = self.resize._random_scale(), self.resize.resize.keep_ratio
        else:
            scale, keep_ratio = self.resize.scale, self.resize.keep_ratio
        size = np.array(rescale_size(window_size.tolist(), scale) if keep_ratio else scale)
        scale_factor = tuple((size / window_size).tolist())
        results.update(scale=scale, scale_factor=scale_factor, keep_ratio=keep_ratio)
        return size

    def _render(
        self,
        visible: np.ndarray,
        target: np.ndarray,
        size: np.ndarray,
        direction: str | None,
        recolour: Callable,
    ) -> np.ndarray:
        """Draw the (h, w, 3) visible pixels into the ``target`` box of a (3, H, W) output."""
        width, height = np.maximum(size, self.pad.size if self.pad else 0)
        output = np.empty((3, height, width), np.uint8)
        output[:, size[1] :], output[:, : size[1], size[0] :] = 0, 0

        x1, y1, x2, y2 = target.tolist()
        if self.expand and [x2 - x1, y2 - y1] != size.tolist():
            fill = np.full((1, 1, 3), self.expand.mean, np.uint8)
            output[:, : size[1], : size[0]] = recolour(fill)
        if x2 > x1 and y2 > y1:
            if (x2 - x1) * (y2 - y1) < visible.shape[0] * visible.shape[1]:
                visible = cv2.resize(visible, (x2 - x1, y2 - y1))  # leaves fewer pixels to recolour
            for plane, channel in zip(recolour(visible), output, strict=True):
                plane = cv2.flip(plane, _FLIP_CODES[direction]) if direction else plane
                cv2.resize(plane, (x2 - x1, y2 - y1), dst=channel[y1:y2, x1:x2])
        return output


def choose_crop(
    crop: MinIoURandomCrop, boxes: np.ndarray, width: int, height: int
) -> tuple[np.ndarray, np.ndarray] | None:
    """Draw a patch by the rules of ``MinIoURandomCrop``, testing all of its tries at once.

    Args:
        crop: The stock transform, for its settings.
        boxes: (N, 4) x1, y1, x2, y2.
        width: Of the image.
        height: Of the image.

    Returns:
        The (4,) patch and the (N,) mask of the boxes whose centres it holds, or None for no crop.
    """
    size, centres = np.array([[width], [height]]), (boxes[:, :2] + boxes[:, 2:]).T[..., None] / 2
    areas = (boxes[:, 2:] - boxes[:, :2]).prod(axis=1)
    # An IoU is at most the smaller area over the larger, which rules out most draws at no cost.
    smallest_patch = (crop.min_crop_size * size - 2).clip(min=1).prod()
    highest_iou = areas.min(initial=np.inf) / smallest_patch
    while (min_iou := crop.sample_mode[np.random.randint(len(crop.sample_mode))]) != 1:
        if min_iou > highest_iou:
            continue
        shares = np.random.random_sample((2, 2, _CROP_TRIES))
        sizes = size * (crop.min_crop_size + (1 - crop.min_crop_size) * shares[0])  # (2, T)
        starts = 1 + (size - sizes - 1) * shares[1]  # the stock draw runs from 1, not from 0
        starts, ends = starts.astype(int), (starts + sizes).astype(int)
        valid = (sizes <= 2 * sizes[::-1]).all(axis=0) & (ends > starts).all(axis=0)
        low, high = starts[:, None], ends[:, None]  # (2, 1, T)
        inside = ((centres > low) & (centres < high)).all(axis=0)  # (N, T)
        if len(boxes):
            valid &= inside.any(axis=0)
        if min_iou:
            sides = np.minimum(boxes.T[2:, :, None], high) - np.maximum(boxes.T[:2, :, None], low)
            shared = sides.clip(min=0).prod(axis=0)
            unions = areas[:, None] + (ends - starts).prod(axis=0) - shared
            valid &= (shared >= min_iou * unions).all(axis=0)
        if valid[first := valid.argmax()]:
            patch = np.concatenate([starts[:, first], np.minimum(ends[:, first], size[:, 0])])
            return patch, inside[:, first]
    return None


def random_colour_change(distort: PhotoMetricDistortion, defer_gain: bool) -> tuple[Any, float]:
    """Draw one of ``PhotoMetricDistortion``'s colour changes.

    Returns:
        A function from a (H, W, 3) uint8 BGR image to its three changed (H, W) channels, and the
        factor that they must still be multiplied by. Without ``defer_gain``, that is 1.
    """
    _, *used, brightness, contrast, saturation, hue, order = distort._random_flags()
    brightness, contrast = brightness if used[0] else 0, contrast if used[1] else 1
    saturation, hue = saturation if used[2] else 1, hue if used[3] else 0
    order = order if used[4] else range(3)

    # Hue and saturation do not depend on the scale. So a brightened image is scaled to fit into
    # 8 bits, and the rest of the gain comes last.
    scale = 255 / (255 + max(brightness, 0))
    deferred = max(contrast / scale, 1.0) if defer_gain else 1.0
    gain = contrast / deferred

    def change(image: np.ndarray) -> list:
        if saturation != 1 or hue:
            image = _change_hsv(_affine(image, scale, scale * brightness), saturation, hue)
            image = _affine(image, gain / scale, 0)
        else:
            image = _affine(image, gain, gain * brightness)
        channels = cv2.split(image)
        return [channels[index] for index in order]

    return change, deferred


def apply_gain(preprocessor: Any, arguments: tuple) -> tuple:
    """Multiply images by their deferred ``gain``, as a data preprocessor's forward pre-hook."""
    data: dict = arguments[0] if arguments else {}
    gains = [sample.get("gain") for sample in data.get("data_samples") or ()]
    if not any(gains):
        return arguments
    images = preprocessor.cast_data(data["inputs"])  # so that 8 bits travel to the GPU
    images = [image * gain if gain else image for image, gain in zip(images, gains, strict=True)]
    return {**data, "inputs": images}, *arguments[1:]


def _affine(pixels: np.ndarray, gain: float, offset: float) -> np.ndarray:
    """Return ``gain * pixels + offset``, rounded and clipped to 8 bits."""
    if abs(gain - 1) < 1e-6 and not offset:
        return pixels
    if offset < 0:  # convertScaleAbs, the fastest way, would reflect negative values
        pixels, offset = cv2.subtract(pixels, (round(-offset / gain),) * 4), 0  # type: ignore
    return cv2.convertScaleAbs(pixels, alpha=gain, beta=offset)


def _change_hsv(image: np.ndarray, saturation: float, hue: float) -> np.ndarray:
    """Multiply the saturation, and turn the hue by an angle in degrees."""
    hues, saturations, values = cv2.split(cv2.cvtColor(image, cv2.COLOR_BGR2HSV))
    if hue:  # in steps of two degrees
        hues = cv2.LUT(hues, ((np.arange(256) + round(hue / 2)) % 180).astype(np.uint8))
    changed = cv2.merge([hues, _affine(saturations, saturation, 0), values])
    return cv2.cvtColor(changed, cv2.COLOR_HSV2BGR)


def _flipped(boxes: np.ndarray, size: np.ndarray, direction: str) -> np.ndarray:
    """Mirror (..., 4) boxes in an image of this (2,) width and height."""
    mirrored = np.tile(size, 2) - boxes[..., [2, 3, 0, 1]]
    return np.where([direction != "vertical", direction != "horizontal"] * 2, mirrored, boxes)
