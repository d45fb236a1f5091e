"""Form training batches, and hand them from a worker process to the main process."""

import io
import pickle
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from mmengine.dataset import pseudo_collate
from mmengine.registry import DATA_SAMPLERS, FUNCTIONS
from torch import Tensor
from torch.utils.data import BatchSampler, Sampler, default_collate, get_worker_info


@DATA_SAMPLERS.register_module()
class WLUBatchSampler(BatchSampler):
    """``BatchSampler`` that reads ``batch_size=None`` as 8, MMDetection's batch for one GPU.

    The paper's configs leave the batch size to ``WLUTrainLoop``. This serves any other loop.
    """

    def __init__(self, sampler: Sampler, batch_size: int | None) -> None:
        super().__init__(sampler, batch_size or 8, drop_last=False)


@FUNCTIONS.register_module()
def wlu_collate(samples: Sequence[dict]) -> Any:
    """``pseudo_collate`` for a worker process, which sends the batch in fewer pieces.

    torch sends every tensor in a shared-memory file of its own, and a sample has five. Here the
    annotations travel as plain bytes, and images of one shape share a single file.

    Args:
        samples: From ``PackDetInputs``.

    Returns:
        An object that arrives in the main process as the result of ``pseudo_collate``.
    """
    batch: Any = pseudo_collate(samples)
    images = batch["inputs"]
    if not get_worker_info() or not all(map(torch.is_tensor, images)):
        return batch
    # Once glibc has freed a block of 30 MB, it keeps up to twice as much for reuse. Otherwise it
    # returns each batch's memory to the system, and page faults take a sixth of the worker's time.
    np.empty(30 * 2**20, np.uint8)
    if len({(image.shape, image.dtype) for image in images}) == 1:
        images = default_collate(images)  # stacks them straight into shared memory
    _ArrayPickler(others := io.BytesIO()).dump({**batch, "inputs": None})
    return _Parcel(images, others.getvalue())


class _ArrayPickler(pickle.Pickler):
    """Pickle tensors as NumPy arrays, which is ten times as fast as torch's own format."""

    def reducer_override(self, value: Any) -> Any:
        if type(value) is Tensor:
            return _tensor, (value.numpy(),)
        return NotImplemented


def _tensor(array: np.ndarray) -> Tensor:
    return torch.from_numpy(array)


class _Parcel:
    def __init__(self, images: Tensor | list[Tensor], others: bytes) -> None:
        self.images, self.others = images, others

    def __reduce__(self) -> tuple:
        return _open_parcel, (self.images, self.others)


def _open_parcel(images: Tensor | list[Tensor], others: bytes) -> dict:
    return {**pickle.loads(others), "inputs": list(images)}
