"""The visualizer that ``--show-dir`` uses."""

from typing import Any

import numpy as np
from mmdet.registry import VISUALIZERS
from mmdet.visualization import DetLocalVisualizer
from mmengine.structures import InstanceData
from PIL import Image

from .drawing import draw_detections


@VISUALIZERS.register_module()
class WLUVisualizer(DetLocalVisualizer):
    """``DetLocalVisualizer`` that draws error bars for detections with uncertainty."""

    def set_image(self, image: np.ndarray) -> None:
        super().set_image(image)
        if hasattr(self, "ax_save"):  # only the main process has one
            self.ax_save.set_autoscale_on(False)  # else boxes outside the image shrink it

    def _draw_instances(
        self, image: np.ndarray, instances: InstanceData, classes: Any, palette: Any
    ) -> np.ndarray:
        if "masks" in instances or not {"edge_stds", "edge_intervals"} & set(instances.keys()):
            return super()._draw_instances(image, instances, classes, palette)
        return np.array(draw_detections(Image.fromarray(image), instances.cpu(), classes))
