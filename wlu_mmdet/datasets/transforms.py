"""Transforms for a data pipeline."""

import numpy as np
from mmcv.transforms import LoadImageFromFile
from mmdet.datasets.transforms import RandomCrop
from mmdet.registry import TRANSFORMS
from mmengine import fileio

from .images import decode_image


@TRANSFORMS.register_module()
class LoadImageAnyDepth(LoadImageFromFile):
    """``LoadImageFromFile`` that keeps the contrast of 16-bit images; see ``decode_image``."""

    def transform(self, results: dict) -> dict:
        path = results["img_path"]
        image = decode_image(fileio.get(path, backend_args=self.backend_args), path)
        results["img"] = image.astype(np.float32) if self.to_float32 else image
        results["img_shape"] = results["ori_shape"] = image.shape[:2]
        return results


@TRANSFORMS.register_module()
class CropNearObject(RandomCrop):
    """``RandomCrop`` that always contains the centre of an object. For large, sparse images."""

    def transform(self, results: dict) -> dict | None:
        centres = results["gt_bboxes"].centers.numpy()
        if "gt_ignore_flags" in results:
            centres = centres[~results["gt_ignore_flags"]]
        self._centre = centres[np.random.randint(len(centres))][::-1] if len(centres) else None
        return super().transform(results)

    def _rand_offset(self, margin: tuple[int, int]) -> tuple[int, int]:
        if self._centre is None:
            return super()._rand_offset(margin)
        centre_in_crop = np.random.uniform(0.05, 0.95, 2) * self.crop_size[::-1]
        top, left = np.clip(self._centre - centre_in_crop, 0, margin).astype(int).tolist()
        return top, left
