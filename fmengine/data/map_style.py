"""A user's own data set in Python: anything with `__len__` and `__getitem__`, whose items are x or (x, label)."""

import threading
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from fmengine.data.arrays import LABEL_KEYS, SAMPLE_KEYS, axis_order, channels_last, shape_asked
from fmengine.data.dataset import PIXELS, Dataset, Reader, ReadRequest, Rows, spread, upload
from fmengine.data.decode import Decoded, Unreadable, from_pillow
from fmengine.data.images import finished
from fmengine.data.labels import NO_LABELS, Labels, distinct, from_values, named
from fmengine.errors import FmengineError
from fmengine.resize import can_convert

_ITEMS_SAMPLED = 64


def as_array(values: Any) -> np.ndarray:
    if not isinstance(values, Tensor):
        return np.asarray(values)
    return (values.float() if values.dtype == torch.bfloat16 else values).numpy(force=True)


class MapStyleDataset(Dataset):
    costly = True

    def __init__(self, source: Any, request: ReadRequest) -> None:
        self._source, self._count, self._request = source, len(source), request
        self._title = f"The {type(source).__name__}"
        self._reading = threading.Lock()  # such a class is written for worker processes, not for threads
        if not self._count:
            raise FmengineError(f"{self._title} holds no samples. Give a data set that has some.")
        x, label = self._item(0)
        is_picture = isinstance(x, Image.Image)
        self._axes = "HWC" if is_picture else axis_order((1, *as_array(x).shape), request, f"{self._title}, stacked,")
        first = self._decode(x, 0).values
        dtype = first.dtype.newbyteorder("=")
        self._own_sides = first.shape[:-1]
        channels = 3 if is_picture and dtype == PIXELS and (request.sides or self._has_colour()) else first.shape[-1]
        shape = shape_asked((*self._own_sides, channels), dtype, request, self._title)
        self._may_resize = request.sides is not None
        super().__init__(shape, NO_LABELS if label is None else self._labels(), dtype, self._axes, bool(request.deep))

    def __len__(self) -> int:
        return self._count

    def reader(self, device: torch.device) -> Reader:
        def read(positions: np.ndarray) -> Rows:
            values = np.concatenate([self._sample(position) for position in positions.tolist()])
            return Rows(upload(self.for_batch(values, positions), device), np.ones(len(positions), bool))

        return read

    def _content(self) -> Iterator[bytes]:
        """Some of the items, unless the data set augments them at random, which would change it at every start."""
        positions = spread(len(self), _ITEMS_SAMPLED).tolist()
        first, second = ([self._sample(position).tobytes() for position in positions] for _ in range(2))
        yield from first if first == second else ()

    def _item(self, position: int) -> tuple[Any, Any]:
        with self._reading:
            item = self._source[position]
        if isinstance(item, Mapping):
            keys = [key for key in SAMPLE_KEYS if key in item]
            if not keys:
                raise FmengineError(f"{self._title} gives dictionaries of {[*item]}. Call the sample `image` or `x`.")
            return item[keys[0]], next((item[key] for key in LABEL_KEYS if key in item), None)
        if isinstance(item, tuple | list) and item and not np.isscalar(item[0]):
            if len(item) > 2:
                raise FmengineError(f"{self._title} gives {len(item)} values an item. Give x, or (x, label).")
            return item[0], item[1] if len(item) == 2 else None
        return item, None

    def _decode(self, x: Any, position: int) -> Decoded:
        if isinstance(x, Image.Image):
            try:
                return from_pillow(x)
            except Unreadable as reason:
                raise FmengineError(f"{self._title}'s item {position} cannot be read: {reason}. Remove it.") from None
        values = np.atleast_1d(as_array(x))
        return Decoded(channels_last(values[None], self._axes)[0] if values.ndim == len(self._axes) else values, None)

    def _sample(self, position: int) -> np.ndarray:
        """[1, H, W, C] or [1, D]."""
        values, profile = self._decode(self._item(position)[0], position)
        channels, *sides = self.sample_shape
        if (
            values.ndim != len(self.sample_shape)
            or not (can_convert(values.shape[-1], channels, self.dtype) if sides else values.shape == (channels,))
            or not (self._may_resize or values.shape[:-1] == self._own_sides)
            or not (values.dtype.newbyteorder("=") == self.dtype or values.dtype.kind == self.dtype.kind == "f")
        ):
            raise FmengineError(
                f"{self._title}'s item {position}, {values.dtype} of shape {values.shape} with the channels last, is "
                "unlike its first. Give every item the same dtype and channels, and the same size unless you set one."
            )
        values = values.astype(self.dtype)  # a copy: the array is the user's
        return (
            finished(Decoded(values, profile), self.sample_shape, self._request.convert_profiles)
            if sides
            else values[None]
        )

    def _has_colour(self) -> bool:
        items = ((self._item(position)[0], position) for position in spread(len(self), _ITEMS_SAMPLED).tolist())
        return any(self._decode(*item).values.shape[-1] == 3 for item in items)

    def _labels(self) -> Labels:
        """From a list such as torchvision's `targets`, if the items bear it out; else every item has to be read."""

        def label(position: int) -> Any:
            value = self._item(position)[1]
            return as_array(value).tolist() if isinstance(value, Tensor | np.ndarray) else value

        values = next((getattr(self._source, key) for key in ("targets", "labels") if hasattr(self._source, key)), ())
        values = as_array(values).tolist() if isinstance(values, Tensor | np.ndarray) else values
        is_listed = isinstance(values, list) and len(values) == len(self)
        if not is_listed or any(values[i] != label(i) for i in spread(len(self), _ITEMS_SAMPLED).tolist()):
            values, is_listed = [label(position) for position in range(len(self))], False
        labels = from_values(values, f"the {type(self._source).__name__}")
        # A target_transform may have renumbered torchvision's `classes`. Hugging Face's names are with its features.
        names = getattr(self._source, "classes", None) if is_listed or not hasattr(self._source, "targets") else None
        features = getattr(self._source, "features", None)
        if isinstance(features, Mapping):
            names = next((getattr(features[key], "names", None) for key in LABEL_KEYS if key in features), names)
        if labels.numbers is None or labels.names or not isinstance(names, list | tuple):
            return labels
        return named(labels.numbers, distinct(names)) if labels.numbers.max() < len(names) else labels
