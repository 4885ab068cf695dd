"""Data sets, the order they are read in, and `prepare`."""

from fmengine.data.batches import Batch, read_batches, training_batches
from fmengine.data.checkerboard import Checkerboard
from fmengine.data.dataset import Dataset
from fmengine.data.prefetch import Prefetcher
from fmengine.data.preparing import Prepared, prepare
from fmengine.data.sources import open_dataset, open_training_set

__all__ = [
    "Batch",
    "Checkerboard",
    "Dataset",
    "Prefetcher",
    "Prepared",
    "open_dataset",
    "open_training_set",
    "prepare",
    "read_batches",
    "training_batches",
]
