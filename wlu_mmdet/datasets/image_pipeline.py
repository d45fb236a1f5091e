"""Read and transform single images exactly as a config's test dataset does."""

import tempfile
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from mmcv.transforms import Compose
from mmengine.config import Config

from .images import read_image
from .pipelines import image_steps, reads_bgr, stretches_deep_images


class ImagePipeline:
    """A config's test pipeline, in two parts: loading an image, and then transforming it.

    Both give MMDetection's ``results``: a dict with the pixels as ``img``.

    Attributes:
        reads_bgr: Whether the loader gives an 8-bit image's BGR pixels unchanged.
    """

    def __init__(self, cfg: Config) -> None:
        loader, *steps = image_steps(cfg)
        self._loader, self._steps = Compose([loader]), Compose(steps)
        self._to_float32 = loader.get("to_float32", False)
        self.reads_bgr, self._stretches = reads_bgr(cfg), stretches_deep_images(cfg)

    def load_file(self, path: str | Path) -> dict[str, Any]:
        """Read an image file. Raise ``ValueError`` if it is damaged."""
        if self.reads_bgr:
            pixels = read_image(path)  # which also notices a truncated file
            if pixels.dtype == np.uint8 or self._stretches:
                return dict(self.load_array(pixels), img_path=str(path))
        try:
            results = self._loader(dict(img_path=str(path), img_id=0))
        except (AssertionError, AttributeError, cv2.error) as error:  # as mmcv's loader fails
            raise ValueError(f"The config's loader cannot read {path}: {error}") from error
        if results is None:
            raise ValueError(f"The config's loader cannot read {path}.")
        return results

    def load_frame(self, pixels: np.ndarray) -> dict[str, Any]:
        """Load a frame of a video or a stack, as if it were an image file of its own."""
        if self.reads_bgr and pixels.dtype == np.uint8 and pixels.shape[2:] == (3,):
            return self.load_array(pixels)
        with tempfile.TemporaryDirectory() as folder:  # a loader takes only a path
            file = Path(folder, "frame.png" if pixels.dtype == np.uint8 else "frame.tif")
            cv2.imwrite(str(file), pixels)
            return self.load_file(file)

    def load_array(self, pixels: np.ndarray) -> dict[str, Any]:
        """Take an array in the place of what the loader would give."""
        if self.reads_bgr and (pixels.ndim != 3 or pixels.shape[2] != 3):
            raise ValueError(f"An array must be (H, W, 3) in BGR order, not {pixels.shape}.")
        top = pixels.max() if self.reads_bgr and pixels.dtype != np.uint8 else 255
        if 0 < top <= 1 or top > 256:
            raise ValueError(f"An array must span 0..255, but this one ends at {top:g}.")
        pixels = pixels.astype(np.float32) if self._to_float32 else pixels
        return dict(img=pixels, ori_shape=pixels.shape[:2], img_shape=pixels.shape[:2])

    def transform(self, loaded: dict[str, Any]) -> dict[str, Any]:
        """Run the steps after the loader. The new ``img`` is (H, W, C)."""
        try:
            results = self._steps({"scale_factor": (1, 1), **loaded})
        except cv2.error as error:
            height, width = loaded["img"].shape[:2]
            if max(height, width) > 20 * min(height, width):
                cause = "is too thin to be resized for this model."
            else:
                cause = f"with {np.atleast_3d(loaded['img']).shape[2]} channel(s) fails: {error}"
            raise ValueError(f"An image of {width} x {height} {cause}") from None
        return dict(results, img=np.atleast_3d(results["img"]))
