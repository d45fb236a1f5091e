"""``WLUDetector``: the plugin's post-processing and intervals, on any MMDetection detector."""

import copy
import functools
import inspect
from collections.abc import Mapping
from typing import Any

from mmdet.models import (
    RTMDet,
    RTMDetHead,
    SingleStageDetector,
    SSDHead,
    TwoStageDetector,
    YOLOV3Head,
)
from mmdet.models.utils import unpack_gt_instances
from mmdet.registry import MODELS
from mmdet.structures import SampleList
from mmengine.config import Config, ConfigDict
from torch import Tensor, nn

from ..core.calibration.calibrator import Calibrator
from ..datasets.pipelines import inference_pipeline
from ..postprocess import PostProcessor
from ..postprocess.keys import PLUGIN_KEYS, box_section, require_known_keys, with_keys
from .decoders import decoder_for
from .loading import LoadCheck
from .plan import Plan
from .sources import Batch
from .upgrades import baseline_plan, choose_plan
from .validity import pop_calibrator, weights_version
from .yolo.loss import yolo_losses
from .yolo.targets import require_stock_parts


@MODELS.register_module()
class WLUDetector(nn.Module):
    """A detector of class ``base``, with that class's arguments, losses and checkpoint keys.

    Args:
        base: Any detector's class or name. The result is an instance of it. Without one, this is a
            plain one- or two-stage detector, in which the faults of a stock YOLOv3 head are mended.
        variance_branch: The settings of a ``VarianceBranch``, as releases up to 0.2.0 wrote them.

    Attributes:
        calibrator: The one that the last checkpoint embedded. ``wlu_plan`` decides whether it
            applies. ``state_dict`` leaves it out, so that no training run saves it.
        cfg: The whole config, as ``init_detector`` sets it. It names the test pipeline.
    """

    calibrator: Calibrator | None = None
    cfg: Config | None = None

    def __new__(cls, *args: Any, base: str | type | None = None, **kwargs: Any) -> "WLUDetector":
        return _blank(cls, detector_class(base, kwargs))

    def __reduce_ex__(self, protocol: Any) -> tuple:
        return _blank, type(self).__bases__, vars(self)

    def __init__(
        self,
        *args: Any,
        base: str | type | None = None,
        variance_branch: dict | None = None,
        **kwargs: Any,
    ) -> None:
        arguments = copy.deepcopy(kwargs)  # detectors write into their settings
        test_cfg = ConfigDict(arguments.get("test_cfg") or {})
        takes = inspect.signature(super().__init__).parameters
        if "test_cfg" not in takes and test_cfg.keys() <= set(PLUGIN_KEYS):
            arguments.pop("test_cfg", None)
        super().__init__(*args, **arguments)
        patch_ssd_head(self)
        self.test_cfg = {**(self.test_cfg or {}), **test_cfg}
        self.built_from = dict(copy.deepcopy(kwargs), base=base, variance_branch=variance_branch)
        self.variance_branch: Any = MODELS.build(variance_branch) if variance_branch else None
        self.load_check = LoadCheck(self)

        head = getattr(self, "bbox_head", None)
        plain = super().predict.__func__ is SingleStageDetector.predict  # type: ignore[misc]
        self.head_decoder = decoder_for(head) if plain else None
        self.mends_yolov3 = base is None and type(head) is YOLOV3Head
        if self.mends_yolov3:
            require_stock_parts(head)
        self._parsed: tuple[Any, Any] = (None, None)  # a copy of test_cfg, and its PostProcessor
        self._planned: tuple[Any, Any] = (None, None)  # all that the plan depends on, and the plan
        baseline_plan(self)  # a mistake in test_cfg fails now, not after training

    @property
    def test_cfg(self) -> Any:
        """Shared with the head that reads it, so that changing either one takes effect."""
        return vars(self).get("_test_cfg")

    @test_cfg.setter
    def test_cfg(self, value: Any) -> None:
        before = self.test_cfg or value
        self._test_cfg = value = ConfigDict(value) if type(value) is dict else value
        head = getattr(self, "roi_head", None) or getattr(self, "bbox_head", None)
        if value and getattr(head, "test_cfg", None) == box_section(before):
            head.test_cfg = box_section(value)  # type: ignore[union-attr]

    @property
    def post(self) -> PostProcessor:
        """``test_cfg``, parsed. It is parsed again only if it has changed."""
        if self._parsed[0] != self.test_cfg:
            require_known_keys(self.test_cfg, head_has_own_keys=not self.head_decoder)
            self._parsed = copy.deepcopy(self.test_cfg), PostProcessor.parse(self.test_cfg)
        return self._parsed[1]

    def wlu_plan(self) -> Plan:
        """Return how the detector predicts. The plan is new after a weight or setting changed."""
        self.load_check.require_filled()
        pipeline = self.calibrator and self.cfg and inference_pipeline(self.cfg)
        state = (self.post, self.calibrator, weights_version(self), pipeline)
        if self._planned[0] != state or self._planned[0][0] is not self.post:
            self._planned = (*state[:3], copy.deepcopy(pipeline)), choose_plan(self)
        return self._planned[1]

    def predict(
        self, batch_inputs: Tensor, batch_data_samples: SampleList, rescale: bool = True
    ) -> SampleList:
        return self.wlu_plan().predict(self, Batch.of(batch_inputs, batch_data_samples, rescale))

    def stock_predict(self, batch: Batch) -> SampleList:
        """Predict as ``base`` does."""
        options = {} if batch.rescale else dict(rescale=False)  # a user's class may not take it
        return super().predict(batch.inputs, batch.samples, **options)  # type: ignore[misc]

    def with_test_cfg(self, **keys: Any) -> "WLUDetector":
        """Return a shallow copy of the detector and of its box head, with these keys set."""
        other, name = copy.copy(self), "roi_head" if hasattr(self, "roi_head") else "bbox_head"
        other._test_cfg = ConfigDict(with_keys(self.test_cfg, **keys))
        if head := copy.copy(self._modules.get(name)):
            head.test_cfg = box_section(other.test_cfg)
            other._modules = {**self._modules, name: head}
        return other

    def configured(self, post: PostProcessor) -> "WLUDetector":
        """Return a detector whose ``test_cfg`` describes ``post``: this one, or a copy."""
        changes = post.changes_from(self.post)
        return self.with_test_cfg(**changes) if changes else self

    def loss(self, batch_inputs: Tensor, batch_data_samples: SampleList) -> dict:
        self._planned = (None, None)  # some optimizers write weights in a way that leaves no trace
        self.load_check.clear()
        if not self.mends_yolov3:
            return super().loss(batch_inputs, batch_data_samples)  # type: ignore[misc]
        head: Any = self.bbox_head
        (maps,) = head(self.extract_feat(batch_inputs))  # type: ignore[operator]
        return yolo_losses(head, maps, None, *unpack_gt_instances(batch_data_samples)[:2])

    def _load_from_state_dict(self, state_dict: dict, prefix: str, *args: Any) -> None:
        self.calibrator = pop_calibrator(state_dict, prefix)
        state_dict.pop(f"{prefix}variance_branch.status", None)  # of format 1
        super()._load_from_state_dict(state_dict, prefix, *args)


def patch_ssd_head(model: nn.Module) -> None:
    """Give ``SSDHead`` the ``loss_cls`` that MMDetection 3.3.0 reads but never sets."""
    for head in model.modules():
        if isinstance(head, SSDHead) and not hasattr(head, "loss_cls"):
            head.loss_cls = None


def as_wlu_detector(settings: Mapping[str, Any]) -> ConfigDict:
    """Return a model's settings with ``WLUDetector`` on top of the class that they name."""
    if str(settings["type"]).rpartition(".")[2] == "WLUDetector":
        return ConfigDict(settings)
    return ConfigDict({**settings, "type": "WLUDetector", "base": settings["type"]})


def detector_class(base: str | type | None, settings: Mapping[str, Any]) -> type:
    """Return the class that ``base`` names, or else the plain class that fits the settings."""
    if base is None:
        if "roi_head" in settings:
            return TwoStageDetector
        head = settings.get("bbox_head", {}).get("type")
        head = MODELS.get(head) if isinstance(head, str) else head
        return RTMDet if head and issubclass(head, RTMDetHead) else SingleStageDetector
    kind = MODELS.get(base) if isinstance(base, str) else base
    if not hasattr(kind, "predict"):
        raise ValueError(f"{base!r} is not a detector that MMDetection knows.")
    return kind  # type: ignore[return-value]


@functools.cache
def _joined(ours: type, base: type) -> type[WLUDetector]:
    return type(base.__name__, (ours, base), {})


def _blank(ours: type, base: type) -> WLUDetector:
    return object.__new__(_joined(ours, base))
