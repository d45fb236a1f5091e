"""Seeded random datasets: any layout reads back, and any damage gives a result or a clear error."""

import random
import re

import numpy as np
import pytest
from layout_helpers import random_dataset, read_back, write

from wlu_mmdet.apis.init.splits import check_images
from wlu_mmdet.datasets.discovery import find_splits
from wlu_mmdet.datasets.labels import LabelError

TOKENS = [
    "",
    "-1",
    "0",
    "1e999",
    "nan",
    "null",
    "[]",
    "{}",
    '"x"',
    "true",
    "9" * 400,
    "\0",
    "é",
    "..",
]


@pytest.mark.parametrize("seed", range(150))
def test_a_dataset_in_a_random_layout_reads_back(seed, tmp_path):
    files, truth = random_dataset(random.Random(seed))
    splits, notes = find_splits(write(tmp_path, files))
    assert {name: read_back(split.settings, tmp_path) for name, split in splits.items()} == truth
    left_out = {name for name in files for note in notes if f"{tmp_path}/{name}." in note}
    assert left_out == files.keys() & {"notes.json", "clip.psd"}


def mutated(text, rng):
    pieces = re.findall(r'"[^"]*"|[\w.]+|\W', text)
    for _ in range(rng.randint(1, 3)):
        at = rng.randrange(len(pieces) or 1)
        pieces[at : at + rng.choice([0, 1, 1, 1, 5, 999])] = [
            rng.choice(rng.choice([TOKENS, pieces or TOKENS]))
        ]
    return "".join(pieces)


@pytest.mark.parametrize("seed", range(30))
def test_a_damaged_label_file_gives_a_result_or_a_clear_error(seed, tmp_path):
    rng = random.Random(seed)
    files, _ = random_dataset(rng)
    write(tmp_path, files)
    for name in rng.choices([name for name, text in files.items() if text], k=20):
        write(tmp_path, {name: mutated(files[name], rng)})
        try:
            splits = [check_images(split) for split in find_splits(tmp_path)[0].values()]
        except LabelError as error:
            assert str(error).startswith(str(tmp_path))
        else:
            boxes = [box[:4] for split in splits for image in split.images for box in image.boxes]
            assert all(np.isfinite(box).all() and min(box[2:]) > 0 for box in boxes)
        write(tmp_path, {name: files[name]})
