"""Our post-processing, uncertainty and intervals, on any MMDetection detector."""

import copy
import functools
import inspect
import warnings
from collections.abc import Mapping
from typing import Any

from mmdet.models import RTMDet, RTMDetHead, SingleStageDetector, TwoStageDetector, YOLOV3Head
from mmdet.models.utils import unpack_gt_instances
from mmdet.registry import MODELS
from mmdet.structures import SampleList
from mmengine.config import Config, ConfigDict
from torch import Tensor, nn

from ..core.calibration.stored import Calibration, StoredCalibration
from ..core.table import missing_column
from ..datasets.pipelines import inference_loader, innermost
from ..engine.install import ops_device
from ..postprocess import PostProcessor
from ..postprocess.keys import OURS, box_section, flattened, names_fusion, require_known
from ..postprocess.pipeline import without_steps_that_need
from .decoders import decoder_for
from .loading import LoadCheck
from .sources import Batch, BeforeSuppression, Decoded, FinalBoxes, Plan, Source
from .ssd import mend_heads
from .validity import changes, checksum_of, settings_of
from .variance_branch import BRANCH_COLUMNS
from .yolo.loss import yolo_losses
from .yolo.targets import require_stock_parts


@MODELS.register_module()
class WLUDetector(nn.Module):
    """A detector of class ``base``, with its arguments, losses and checkpoint keys, and our steps.

    What ``wlu calibrate`` and ``wlu upgrade`` fitted is loaded with the weights, and holds until
    those change. ``state_dict`` leaves the calibration out, so no training run saves one.

    Args:
        base: Any detector's class or name. The result is an instance of it. Without one, this is a
            plain one- or two-stage detector, in which a stock YOLOv3 head has its faults mended.
        variance_branch: A ``VarianceBranch``, as ``wlu upgrade`` writes it.
    """

    cfg: Config | None = None  # as in MMDetection's `init_detector`; it names the test pipeline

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
        own = copy.deepcopy(kwargs)  # detectors write into their settings
        test_cfg = ConfigDict(own.get("test_cfg") or {})
        takes = inspect.signature(super().__init__).parameters
        if "test_cfg" not in takes and test_cfg.keys() <= set(OURS):
            own.pop("test_cfg", None)
        super().__init__(*args, **own)
        mend_heads(self)
        self.test_cfg = {**(self.test_cfg or {}), **test_cfg}
        self.built_from = dict(copy.deepcopy(kwargs), base=base, variance_branch=variance_branch)
        self.variance_branch: Any = MODELS.build(variance_branch) if variance_branch else None
        self.stored_calibration: StoredCalibration | None = None
        self.load_check = LoadCheck(self)

        head = getattr(self, "bbox_head", None)
        plain = super().predict.__func__ is SingleStageDetector.predict  # type: ignore[misc]
        self.head_decoder = decoder_for(head) if plain else None
        self.mends_yolov3 = base is None and type(head) is YOLOV3Head
        if self.mends_yolov3:
            require_stock_parts(head)
        self._plan: Plan | None = None
        self._plan_for(self.test_cfg)  # a mistake fails now, not after training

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

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self.training:  # batch norm's statistics move even without an optimizer
            self.stored_calibration = None
        return super().forward(*args, **kwargs)

    def loss(self, batch_inputs: Tensor, batch_data_samples: SampleList) -> dict:
        self.stored_calibration = None
        self.load_check.clear()
        if not self.mends_yolov3:
            return super().loss(batch_inputs, batch_data_samples)  # type: ignore[misc]
        head: Any = self.bbox_head
        (maps,) = head(self.extract_feat(batch_inputs))  # type: ignore[operator]
        return yolo_losses(head, maps, None, *unpack_gt_instances(batch_data_samples)[:2])

    def own_predict(self, inputs: Tensor, samples: SampleList, rescale: bool) -> SampleList:
        """Predict as ``base`` does. A user's own class need not take ``rescale``."""
        options = {} if rescale else dict(rescale=False)
        return super().predict(inputs, samples, **options)  # type: ignore[misc]

    def predict(
        self, batch_inputs: Tensor, batch_data_samples: SampleList, rescale: bool = True
    ) -> SampleList:
        source, steps, _ = self.wlu_plan()
        has_ops = ops_device(batch_inputs.device) == batch_inputs.device
        if steps.is_stock and not self.mends_yolov3 and (has_ops or not self.head_decoder):
            return self.own_predict(batch_inputs, batch_data_samples, rescale)
        detections = source.detect(self, Batch.of(batch_inputs, batch_data_samples, rescale), steps)
        by_image = detections.to_instances(len(batch_data_samples))
        for sample, instances in zip(batch_data_samples, by_image, strict=True):
            sample.pred_instances = instances
            if steps.description:
                sample.set_metainfo(dict(intervals=steps.description))
        return batch_data_samples

    def wlu_plan(self) -> Plan:
        """Return the plan for the settings of this moment. It is made anew when they change."""
        self.load_check.require_filled()
        pipeline = (
            self.stored_calibration and self.cfg and innermost(inference_loader(self.cfg)).pipeline
        )
        settings = (bool(self.stored_calibration), self.test_cfg, pipeline)
        if self._plan is None or self._plan.settings != settings:
            test_cfg = self.test_cfg
            if self.variance_branch and not self.fitted_branch():
                _warn("Training outdated the variance branch, so it is off. Run `wlu upgrade`.")
                own = self.head_decoder.columns if self.head_decoder else set()
                test_cfg = without_steps_that_need(test_cfg, BRANCH_COLUMNS - own)
            plan = self._plan_for(test_cfg, self._valid_calibration())
            self._plan = plan._replace(settings=copy.deepcopy(settings))
        return self._plan

    def _plan_for(
        self, test_cfg: Mapping[str, Any], calibration: Calibration | None = None
    ) -> Plan:
        """Choose the source for ``test_cfg``. Raise ``ValueError`` if none gives what it needs."""
        require_known(test_cfg, others_read_it=not self.head_decoder)
        if flattened(test_cfg).get("flip") and not self.head_decoder:
            raise ValueError("test_cfg.flip needs a head that has a decoder.")
        if self.head_decoder:
            source: Source = Decoded(self.head_decoder)
            wanted = PostProcessor(test_cfg)
            columns = self.head_decoder.columns | (
                BRANCH_COLUMNS if self.variance_branch else set()
            )
        elif hasattr(getattr(self, "bbox_head", None), "convs_variance"):
            return Plan(
                source := FinalBoxes(self), PostProcessor(test_cfg, calibration, source.skip)
            )
        else:
            source, columns = FinalBoxes(self), frozenset()
            wanted = PostProcessor(test_cfg, skip=set() if names_fusion(test_cfg) else {"nms"})
            if wanted.fuses and "nms" in source.skip:
                if not BeforeSuppression.stage(self):
                    raise ValueError("This detector shows us no boxes before suppression to fuse.")
                source = BeforeSuppression()
        for name in wanted.needs - columns:
            raise missing_column(name)
        return Plan(source, PostProcessor(test_cfg, calibration, source.skip))

    def fitted_branch(self) -> nn.Module | None:
        """Return the variance branch, unless the weights have changed since it was fitted."""
        return self.variance_branch if self.stored_calibration else None

    def adopt_calibration(self, calibration: Calibration | None, cfg: Config) -> None:
        """Take the branch and a calibration as fitted, to these weights and to ``cfg``."""
        self.test_cfg = {**self.test_cfg, **cfg.model.test_cfg}
        self.built_from, self.cfg = cfg.model, cfg
        settings = settings_of(cfg.model, self.test_cfg, cfg)
        self.stored_calibration = StoredCalibration(
            calibration, checksum_of(self.state_dict()), settings
        )
        self._plan = None

    def _valid_calibration(self) -> Calibration | None:
        if not (self.stored_calibration and self.stored_calibration.calibration):
            return None
        now = settings_of(self.built_from, self.test_cfg, self.cfg)
        if changed := changes(self.stored_calibration.settings, now):
            _warn(f"No intervals: {', '.join(changed)} changed since calibration.")
            return None
        return self.stored_calibration.calibration

    def _load_from_state_dict(self, state_dict: dict, prefix: str, *args: Any) -> None:
        self.stored_calibration, self._plan = StoredCalibration.pop_from(state_dict, prefix), None
        weights = {name: value for name, value in state_dict.items() if name.startswith(prefix)}
        if self.stored_calibration and self.stored_calibration.checksum != checksum_of(weights):
            _warn("No intervals: the weights changed since calibration.")
            self.stored_calibration = None
        state_dict.pop(f"{prefix}variance_branch.status", None)  # of format 1
        super()._load_from_state_dict(state_dict, prefix, *args)


def detector_class(base: str | type | None, settings: Mapping[str, Any]) -> type:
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


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=2)
