"""The detector that brings our post-processing, uncertainty and intervals to a stock head."""

import copy
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from mmdet.models import RTMDetHead, SingleStageDetector
from mmdet.registry import MODELS
from mmdet.structures import SampleList
from mmengine.config import Config
from mmengine.dist import get_world_size
from torch import Tensor, nn

from ..data.pipelines import loading_options, resizing_steps
from ..postprocess import Fields, Frames, PostProcessor, by_image
from ..postprocess.fields import require_fields
from ..postprocess.intervals import Calibration
from ..postprocess.pipeline import without_steps_that_need
from .certificate import Certificate, checksum_of, settings_of
from .decoders import decoder_for
from .variance_branch import VarianceBranch

BRANCH_FIELDS = {"edge_stds", "shifts"}


@MODELS.register_module()
class WLUDetector(SingleStageDetector):
    """A replacement for a stock one-stage detector, with its arguments and checkpoint keys.

    It lets the stock head use ``MNMS``, and serves intervals if its checkpoint is calibrated.
    ``state_dict`` leaves the calibration out, so no checkpoint of a training run has one.

    Args:
        variance_branch: A ``VarianceBranch``, as ``wlu upgrade`` writes it.
        use_syncbn: As for the ``RTMDet`` detector, and likewise only with its heads.
    """

    def __init__(
        self,
        *args: Any,
        variance_branch: dict | None = None,
        use_syncbn: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **copy.deepcopy(kwargs))  # detectors write into their settings
        self._built_from = copy.deepcopy(dict(kwargs, variance_branch=variance_branch))
        self.variance_branch: Any = MODELS.build(variance_branch) if variance_branch else None
        self.certificate: Certificate | None = None
        self.cfg: Config | None = None  # `init_detector` and `WLURunner` set it
        self._prepared: tuple[Any, PostProcessor] | None = None
        self._misfit: str | None = None
        self.decoder = decoder_for(self.bbox_head)
        fields = self.decoder.fields | (BRANCH_FIELDS if variance_branch else set())
        require_fields(PostProcessor(self.test_cfg or {}).needs, fields)
        if use_syncbn and isinstance(self.bbox_head, RTMDetHead) and get_world_size() > 1:
            nn.SyncBatchNorm.convert_sync_batchnorm(self)

    @property
    def test_cfg(self) -> Any:
        """The head's own, so that changing either one takes effect."""
        return self.bbox_head.test_cfg

    @test_cfg.setter
    def test_cfg(self, value: Any) -> None:
        self.bbox_head.test_cfg = value

    def extract_feat(self, batch_inputs: Tensor) -> Sequence[Tensor]:
        if self.training:  # batch norm's statistics move even without an optimizer
            self._outdate()
        return super().extract_feat(batch_inputs)

    def loss(self, batch_inputs: Tensor, batch_data_samples: SampleList) -> dict:
        self._outdate()
        self._misfit = None
        return self.decoder.loss(self.extract_feat(batch_inputs), batch_data_samples)

    def predict(
        self, batch_inputs: Tensor, batch_data_samples: SampleList, rescale: bool = True
    ) -> SampleList:
        metas = [sample.metainfo for sample in batch_data_samples]
        frames = Frames.of(metas, rescale, batch_inputs.device)
        candidates = self.candidates(self.extract_feat(batch_inputs), frames)
        postprocess = self.postprocessor()
        found = by_image(postprocess(candidates, frames), len(metas))
        if postprocess.calibration:
            for sample in batch_data_samples:
                sample.set_metainfo(dict(intervals=postprocess.promise))
        return self.add_pred_to_datasample(batch_data_samples, found)

    def candidates(self, features: Sequence[Tensor], frames: Frames) -> Fields:
        """Run the head, and return the boxes that post-processing starts from."""
        return self.decode(self.bbox_head(features), features, frames, self.test_cfg)

    def decode(
        self,
        outputs: tuple,
        features: Sequence[Tensor],
        frames: Frames,
        test_cfg: Mapping[str, Any],
    ) -> Fields:
        found = self.decoder.candidates(outputs, frames, test_cfg)
        if self._misfit:
            raise RuntimeError(self._misfit)
        if self.has_fitted_branch():
            found = self.variance_branch(features, found, frames.limits * frames.scales)
        return found

    def postprocessor(self) -> PostProcessor:
        """Return what ``test_cfg`` describes, with intervals only if they hold for it."""
        resizing = (
            self.certificate and self.cfg and (resizing_steps(self.cfg), loading_options(self.cfg))
        )
        state = (repr(self.test_cfg), repr(resizing), self.has_fitted_branch())
        if self._prepared is None or self._prepared[0] != state:
            test_cfg = self.test_cfg
            if self.variance_branch and not self.has_fitted_branch():
                _warn("Training outdated the variance branch, so it is off. Run `wlu upgrade`.")
                test_cfg = without_steps_that_need(test_cfg, BRANCH_FIELDS - self.decoder.fields)
            self._prepared = (state, self.postprocessor_for(test_cfg, self._valid_calibration()))
        return self._prepared[1]

    def postprocessor_for(
        self, test_cfg: Mapping[str, Any], calibration: Calibration | None
    ) -> PostProcessor:
        return PostProcessor({**test_cfg, **self.decoder.overrides}, calibration)

    def certify(self, calibration: Calibration, cfg: Config) -> None:
        """Serve intervals while the weights, the settings and the pipeline stay as they are."""
        self._built_from = copy.deepcopy(cfg.model) if cfg else self._built_from
        settings = settings_of(self._built_from, self.test_cfg, cfg)
        self.certificate = Certificate(calibration, checksum_of(self.state_dict()), settings)
        self.cfg, self._prepared = cfg, None

    def _valid_calibration(self) -> Calibration | None:
        if not self.certificate:
            return None
        if changes := self.certificate.changes(
            settings_of(self._built_from, self.test_cfg, self.cfg)
        ):
            _warn(f"No intervals: {', '.join(changes)} changed since calibration.")
            return None
        return self.certificate.calibration

    def has_fitted_branch(self) -> bool:
        """Whether there is a variance branch that training has not outdated."""
        if not self.variance_branch:
            return False
        if (status := self.variance_branch.status.item()) == VarianceBranch.UNFITTED:
            raise RuntimeError(
                "The variances were never trained: the checkpoint has no variance branch. "
                "Use the model.pth that `wlu upgrade` wrote beside this config."
            )
        return status == VarianceBranch.FITTED

    def _outdate(self) -> None:
        self.certificate = self._prepared = None
        if self.variance_branch:
            self.variance_branch.outdate()

    def _load_from_state_dict(self, state_dict: dict, prefix: str, *args: Any) -> None:
        self._outdate()  # the branch's own status follows, if the checkpoint has one
        if self.variance_branch:
            self.variance_branch.status.fill_(VarianceBranch.UNFITTED)
        self._misfit = _misfit(self.bbox_head, state_dict, f"{prefix}bbox_head.")
        if certificate := Certificate.pop_from(state_dict, prefix):
            names = [name for name in self.state_dict() if prefix + name in state_dict]
            if certificate.checksum == checksum_of({n: state_dict[prefix + n] for n in names}):
                self.certificate = certificate
            else:
                _warn("No intervals: the weights changed since calibration.")
        super()._load_from_state_dict(state_dict, prefix, *args)


def _misfit(head: nn.Module, state_dict: dict, prefix: str) -> str | None:
    """Describe a stored weight of another shape, which MMEngine skips with a line in the log."""
    for name, weight in head.named_parameters():
        if (shape := state_dict.get(prefix + name, weight).shape) != weight.shape:
            return (
                f"The checkpoint's {name} has shape {list(shape)}, not {list(weight.shape)}. Is it "
                "for another number of classes? Use its own config, or train from it."
            )
    return None


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=2)
