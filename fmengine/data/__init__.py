"""Data sets, the order they are read in, and `prepare`."""

from fmengine.data.batches import Batch, Prefetcher, Summary, read_batches, summarise, training_batches
from fmengine.data.checkerboard import Checkerboard
from fmengine.data.dataset import Dataset, paired
from fmengine.data.prepare import Prepared, prepare
from fmengine.data.sources import open_dataset

__all__ = [
    "Batch",
    "Checkerboard",
    "Dataset",
    "Prefetcher",
    "Prepared",
    "Summary",
    "open_dataset",
    "paired",
    "prepare",
    "read_batches",
    "summarise",
    "training_batches",
]
