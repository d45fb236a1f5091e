"""Find the scenes of a dataset: the videos, cameras and near copies, whose images are alike.

Scenes, not images, are the independent samples behind every interval. Names alone cannot tell the
frames of a video from numbered photos. So names propose pairs of images, and likeness decides.
"""

import os
import re
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import coo_matrix
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree

from .boxes import box_area, box_iou
from .table import BoxTable, ranks_in_groups

THUMBNAIL = 12  # the side of the grey pictures by which images are compared
LAYOUT = 6  # images are compared by this many of their largest boxes
_NEAR_COPY = 0.9  # the likeness from which two images are of one scene, whatever their names
MIN_SCENES = 4  # for any statement about new scenes


class Scenes(NamedTuple):
    """The scene of each image, numbered from 0, and how the scenes were found."""

    ids: np.ndarray
    how: str = ""

    @classmethod
    def of(cls, keys: Any, how: str = "") -> "Scenes":
        """Return the scenes of images that have these keys."""
        return cls(np.unique(np.asarray(keys), return_inverse=True)[1], how)

    @property
    def total(self) -> int:
        """The number of scenes."""
        return int(self.ids.max(initial=-1)) + 1

    def subset(self, images: Any) -> "Scenes":
        """Return the scenes of the images with these indices."""
        return Scenes.of(self.ids[np.asarray(images, int)], self.how)

    def sizes(self, images: Any) -> np.ndarray:
        """Return the number of rows in each scene, given the image of each row."""
        return np.bincount(self.ids[np.asarray(images, int)], minlength=self.total)

    def sums(self, values: np.ndarray) -> np.ndarray:
        """Return the (scenes, ...) sums of (images, ...) values."""
        sums = np.zeros((self.total, *values.shape[1:]))
        np.add.at(sums, self.ids, values)
        return sums

    def repeats(self) -> float:
        """Return how many times as many images there are as independent ones.

        Frames are neither independent nor the same, so k frames of a scene count as sqrt(k).
        """
        return float(len(self.ids) / np.sqrt(np.bincount(self.ids)).sum())

    def __str__(self) -> str:
        if self.total == len(self.ids):
            return f"Each of the {self.total:,} images is a scene of its own."
        count = "1 scene" if self.total == 1 else f"{self.total:,} scenes"
        return f"The {len(self.ids):,} images are of {count}, found by {self.how}."


class Appearance(NamedTuple):
    """What images are compared by."""

    layouts: np.ndarray  # (images, LAYOUT, 4) as shares of the image's size, padded with zeros
    thumbnails: Any = None  # (images, THUMBNAIL ** 2); NaN for an unread image

    @classmethod
    def of(cls, boxes: BoxTable, limits: Any, thumbnails: Any = None) -> "Appearance":
        """Describe images by a NumPy table of their objects, and their (images, 4) ``limits``."""
        boxes = boxes if boxes.crowd is None else boxes[~boxes.crowd]
        boxes = boxes[np.argsort(-box_area(boxes.bboxes), kind="stable")]
        ranks = ranks_in_groups(boxes.images)
        boxes, ranks = boxes[ranks < LAYOUT], ranks[ranks < LAYOUT]
        layouts = np.zeros((len(limits), LAYOUT, 4), np.float32)
        layouts[boxes.images, ranks] = boxes.bboxes / np.asarray(limits)[boxes.images]
        return cls(layouts, thumbnails)


def find_scenes(names: Sequence[str], appearance: Appearance, pattern: str | None = None) -> Scenes:
    """Group images into scenes, in time that is about linear in their number.

    Args:
        names: Each image's path, from :func:`relative_names`. Empty if the names are unknown.
        appearance: Of the same images.
        pattern: The user's own rule, as for :func:`match_names`. It replaces the search. An image
            that it does not match is a scene of its own.
    """
    if pattern:
        keys = match_names(names, pattern, "--scenes")
        unique = [key or f"/{row}" for row, key in enumerate(keys)]
        return Scenes.of(unique, f"--scenes {pattern}")

    likeness, count = _Likeness(appearance), len(appearance.layouts)
    rules = [_sequences(names, likeness)] if len(names) > 1 else []
    rules.append(("images that are nearly the same", likeness.near_copies()))
    ids, pairs, used = np.arange(count), np.zeros((2, 0), int), []
    for rule, found in rules:
        if (ids[found[0]] != ids[found[1]]).any():
            pairs = np.hstack([pairs, found])
            graph = coo_matrix((np.ones(pairs.shape[1]), tuple(pairs)), (count, count))
            ids = connected_components(graph, directed=False)[1].astype(int)
            used.append(rule)
    return Scenes(ids, " and ".join(used))


def effective_count(sizes: Any) -> float:
    """Return how many scenes of equal size are worth as much as scenes of these sizes (Kish).

    >>> effective_count([5, 5, 0]), effective_count([9, 1])
    (2.0, 1.21...)
    """
    sizes = np.asarray(sizes, float)
    return float(sizes.sum() ** 2 / max(np.square(sizes).sum(), 1e-30))


def relative_names(paths: Sequence[Any]) -> list[str]:
    """Return each path below the folder that all of them share, with forward slashes."""
    texts = [os.path.abspath(path).replace("\\", "/") for path in paths]  # noqa: PTH100 -- faster
    shared = os.path.commonpath({text.rpartition("/")[0] + "/" for text in texts})
    return [text[len(shared) :].lstrip("/") for text in texts]


def natural_key(name: str) -> str:
    """Return a key that sorts the numbers within names by their value.

    >>> sorted(["a10", "a9"], key=natural_key)
    ['a9', 'a10']
    """
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), name)


def match_names(names: Sequence[str], pattern: str, option: str) -> list[str | None]:
    """Return each name's first folder, if ``pattern`` is ``folder``, or else its match, or None.

    If the regular expression has groups, those that took part are the match. A named group puts
    its name in front.

    >>> match_names(["cam2_07.jpg", "x.jpg"], "(cam.)_", "--scenes")
    ['cam2', None]
    >>> match_names(["30m.jpg"], "(?P<altitude>[0-9]+)m", "--group-by")
    ['altitude 30']
    """
    try:
        search = re.compile("^([^/]+)/" if pattern == "folder" else pattern).search
    except re.error as error:
        raise ValueError(f"{option} is neither `folder` nor a pattern: {error}.") from None
    keys = [hit and _key_of(hit) for hit in map(search, names)]
    if not any(keys):
        raise ValueError(f"{option} {pattern} matches none of the names, such as {names[0]}.")
    return keys


def _key_of(hit: re.Match) -> str:
    titles = {number: name for name, number in hit.re.groupindex.items()}
    pairs = [(titles.get(number), text) for number, text in enumerate(hit.groups(), 1) if text]
    return " ".join(f"{a} {b}" if a and a != b else b for a, b in pairs) or hit[0]


class _Likeness:
    """Compares pairs of images. 1 is the same, 0 is unrelated, and NaN is unknown."""

    def __init__(self, appearance: Appearance) -> None:
        self.layouts, thumbnails = appearance
        self.boxes = (box_area(self.layouts) > 0).sum(axis=1)
        if thumbnails is None:
            thumbnails = np.full((len(self.boxes), THUMBNAIL**2), np.nan, np.float32)
        # What all images share, such as a microscope's vignette, says nothing of the scene.
        is_read = np.isfinite(thumbnails[:, 0])
        shared = thumbnails[is_read].sum(axis=0) / max(int(is_read.sum()), 1)
        self.pixels, self.thumbnails = _standardised(thumbnails), _standardised(thumbnails - shared)

    def __call__(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return np.fmax(self.of_layouts(a, b), self.of_pixels(a, b))

    def of_layouts(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        """Return the mean IoU of each box with the nearest box of the other image."""
        ious = box_iou(self.layouts[a][:, :, None], self.layouts[b][:, None])
        total = ious.max(axis=1).sum(axis=1) + ious.max(axis=2).sum(axis=1)
        has_boxes = (self.boxes[a] > 0) & (self.boxes[b] > 0)
        return total / np.where(has_boxes, self.boxes[a] + self.boxes[b], np.nan)

    def of_pixels(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        """Return the correlation of the thumbnails."""
        return np.einsum("ij,ij->i", self.thumbnails[a], self.thumbnails[b])

    def near_copies(self) -> np.ndarray:
        """Return (2, pairs) of images that are nearly the same."""
        a, b = _nearest(
            self.layouts.sum(axis=1) / np.where(self.boxes, self.boxes, np.nan)[:, None]
        )
        # One or two boxes can agree by chance, so they must agree more closely.
        needed = np.array([1, 0.995, 0.95, _NEAR_COPY])[self.boxes[a].clip(max=3)]
        differ = np.einsum("ij,ij->i", self.pixels[a], self.pixels[b]) < 0.7  # false if unread
        by_layout = np.stack([a, b])[:, (self.of_layouts(a, b) >= needed) & ~differ]
        blocks = self.thumbnails.reshape(-1, 3, THUMBNAIL // 3, 3, THUMBNAIL // 3)
        a, b = _nearest(blocks.mean(axis=(2, 4)).reshape(-1, 9))
        return np.hstack([by_layout, np.stack([a, b])[:, self.of_pixels(a, b) >= 0.97]])


def _standardised(thumbnails: np.ndarray) -> np.ndarray:
    """Return rows whose dot product is their correlation. A blank image stays 0."""
    centred = thumbnails - thumbnails.mean(axis=1, keepdims=True)
    return centred / (np.linalg.norm(centred, axis=1, keepdims=True) + 0.01)


def _nearest(points: np.ndarray, count: int = 4) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of pairs of points, each with about its nearest few. NaNs are skipped."""
    rows = np.flatnonzero(np.isfinite(points[:, 0]))
    if len(rows) < 2:
        return rows[:0], rows[:0]
    neighbours = KDTree(points[rows]).query(points[rows], min(count + 1, len(rows)), eps=1)[1]
    a, b = np.repeat(rows, neighbours.shape[1]), rows[neighbours.ravel()]
    return a[a != b], b[a != b]


def _sequences(names: Sequence[str], likeness: _Likeness) -> tuple[str, np.ndarray]:
    """Return a description, and the (2, pairs) of images that follow each other in one scene."""
    folders = [name.rpartition("/")[0] for name in names]
    # Roboflow adds `.rf.` and a hash to each name.
    stems = [re.sub(r"\.rf\..*|\.\w+$", "", name.rpartition("/")[2]) for name in names]
    series = [
        (f, re.sub(r"\d+(?=\D*$)", "#", stem)) for f, stem in zip(folders, stems, strict=True)
    ]
    lengths, keys = Counter(series), folders
    if not _are_many(folders):
        keys = ["/".join(each if lengths[each] > 1 else each[:1]) for each in series]
    groups = Scenes.of(keys).ids
    order = np.lexsort((np.array([*map(natural_key, stems)]), groups))
    pairs = np.stack([order[:-1], order[1:]])[:, groups[order[:-1]] == groups[order[1:]]]
    alike, group = likeness(*pairs), groups[pairs[0]]

    # A group is a sequence if its neighbours are clearly more alike than random pairs are.
    random = likeness(*np.random.default_rng(0).integers(len(names), size=(2, 1000)))
    chance = np.mean(random[np.isfinite(random)]) if np.isfinite(random).any() else 0
    known = np.bincount(group, np.isfinite(alike), groups.max() + 1)
    excess = np.bincount(
        group, np.nan_to_num(alike - chance - 0.2 * (1 - chance)), groups.max() + 1
    )
    is_sequence = excess > 0.35 * (1 - chance) * np.sqrt(known) + 1e-3 * known
    kind = "folders" if len(set(keys)) == len(set(folders)) > 1 else "numbered names"
    if _are_many(keys):
        return kind, pairs
    if is_sequence[groups].mean() > 0.8:  # then the rest are videos too
        is_sequence[:] = True
    # One sequence can hold several videos. At a cut, likeness drops to chance for a single pair.
    before, after = np.append(0, alike[:-1]), np.append(alike[1:], 0)
    is_cut = np.minimum(before, after) > np.maximum(alike, chance) + 0.4
    return kind, pairs[:, is_sequence[group] & ~is_cut]


def _are_many(keys: Sequence[str]) -> bool:
    """Return whether groups are so many that taking them for scenes is safe even if it is wrong."""
    return effective_count([size for size in Counter(keys).values() if size > 1]) > MIN_SCENES - 1
