"""A loaded detector with its calibration images: how it runs on them, and how it is stored."""

from pathlib import Path
from typing import Any

import numpy as np
from mmengine.dataset import BaseDataset

from ...core.labelled import LabelledBoxes
from ...engine.configs.text import python_literal
from ...engine.data import (
    labelled_images,
    notes_on,
    share_a_scene,
    shared_images,
    training_datasets,
)
from ...engine.inference import LONG_JOB
from ...engine.running import earliest_source, first_batches, network_for, run_on_dataset
from ...engine.tiling import tile_size
from ...models.plan import Plan
from ...models.sources import Source
from ...models.upgrades import baseline_config, record_upgrade
from ...models.validity import embed_calibrator
from ...report.tables import interval
from ..eval_config import load_with_data
from ..inputs import Inputs
from ..loading import save_model
from .large_images import image_sizes, rows_within
from .quantising import int8_network
from .result import Comparison, FitResult, sample_images

_MIN_TILED = 30  # images to fit on, however many tiles they have


class Fit:
    """A loaded detector, its calibration images, and the notes for the report."""

    def __init__(self, inputs: Inputs, max_images: int) -> None:
        self.model, self.notes = load_with_data(inputs)
        self.has_own_split = bool(self.model.cfg.get("calib_dataloader"))
        self.images = labelled_images(self.model.cfg, "calib" if self.has_own_split else "val")
        self.scenes = inputs.scenes
        self._check_overlap(training_datasets(self.model.cfg))
        self.rows, self.sampled = sample_images(len(self.images), max_images, self.images.ann_file)
        self.max_images, self.tile, self.engine = max_images, 0, inputs.engine
        earlier = self.model.wlu_plan().calibrator
        if self.engine == "auto" and earlier and earlier.int8_graph:
            self.engine = "int8"
        # `network` becomes the quantised one, and `exact` stays.
        engine = "onnxruntime" if self.engine == "int8" else self.engine
        # A large image may be cut into tiles, so it counts as several.
        pixels = np.prod(image_sizes(self.images, self.rows), axis=1)
        count = LONG_JOB if tile_size(inputs.tile, earlier) else int(np.ceil(pixels / 5e5).sum())
        self.network = self.exact = network_for(self.model, engine, self.images, count)
        self.notes += notes_on(self.images)
        if not self.has_own_split:
            self.notes.append("These are the validation images, so test the result on others.")

    def _check_overlap(self, training: list[BaseDataset]) -> None:
        if seen := shared_images(self.images, training):
            raise ValueError(
                f"{len(seen)} calibration images, such as {seen[0]}, are training images too. "
                "Intervals from those would be too narrow."
            )
        if count := share_a_scene(self.images, training, self.scenes).sum():
            self.notes.append(
                f"{count:,} of {len(self.images):,} calibration images share a scene with training "
                "images. On new scenes, the intervals may be too narrow and the gain smaller."
            )

    def prepare(self, tile: int) -> None:
        """Settle the tiles, the images that they leave time for, and the engine."""
        self.tile = tile
        if tile:
            self.rows = rows_within(self.images, self.rows, tile, self.max_images, _MIN_TILED)
            sample = f"{len(self.rows):,} of the {len(self.images):,} images"
            self.sampled = f"Fitted on tiles of {tile} px, from {sample} of {self.images.ann_file}."
        if self.engine == "int8":
            self.network = int8_network(self.exact, self.images, self.rows, tile)
        # A network's note may speak of the int8 calibration that this fit replaces.
        is_plain = self.engine == "auto"
        self.notes += [self.network.note if is_plain else f"Engine: {self.engine}.", self.sampled]

    def run(self, plan: Plan, **changes: Any) -> LabelledBoxes:
        """Return the candidates on the calibration images, or with other arguments."""
        given: dict[str, Any] = dict(network=self.network, dataset=self.images, rows=self.rows)
        given |= dict(title="Calibrating", scenes=self.scenes, tile=self.tile)
        return run_on_dataset(plan=plan, **given | changes)

    def check(self, plan: Plan, candidates: LabelledBoxes) -> None:
        """Refuse labels that are these detections, and note what any quantisation costs them."""
        (detections := plan.on_whole_images(candidates)).refuse_pre_labels()
        if self.network is not self.exact:
            exact = plan.on_whole_images(self.run(plan, network=self.exact, title="In float"))
            exact.refuse_pre_labels()
            change = interval(detections.gain_over(exact), "+.2f")
            self.notes.append(f"int8 changes mAP by {change} on these images, before any new step.")

    def validation_rows(self, validation: BaseDataset, at_most: int) -> list[int]:
        """Return a sample of the validation images whose scenes the fit does not see."""
        unseen = np.flatnonzero(~share_a_scene(validation, [self.images], self.scenes))
        rows = unseen[sample_images(len(unseen), at_most, "")[0]].tolist()
        if rows and self.tile:
            return rows_within(validation, rows, self.tile, at_most, _MIN_TILED)
        return rows

    def earliest_source(self, plan: Plan) -> Source:
        probes = first_batches(self.network, self.images)
        return earliest_source(self.exact.current()[0], plan, probes)

    def save(self, plan: Plan, out: Path, comparison: Comparison | None = None) -> FitResult:
        """Write the config as it was before any upgrade, and the weights with the calibrator."""
        assert plan.calibrator
        cfg, state = baseline_config(self.model), self.model.state_dict()
        for name in [name for name in state if name.startswith("variance_branch.")]:
            del state[name]
        if branch := getattr(plan.source, "branch", None):  # of a model that 0.2.0 upgraded
            cfg.model.variance_branch = branch.settings()
            state.update(branch.state_dict(prefix="variance_branch."))
        recorded = record_upgrade(self.model, plan, cfg, state)
        plan.calibrator.settings = dict(recorded, tile=self.tile)
        plan.calibrator.int8_graph = self.network.graph
        state.update(embed_calibrator(plan.calibrator))
        steps = python_literal(plan.calibrator.settings["steps"])
        comment = f"# While its calibration holds, model.pth adds to model.test_cfg: {steps}\n"
        save_model(state, cfg, self.images.metainfo["classes"], out, comment)
        files = [out / "config.py", out / "model.pth"]
        notes = self.notes + plan.calibrator.notes
        return FitResult(files, plan.calibrator, notes, comparison).with_summary()
