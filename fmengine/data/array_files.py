"""Finding the images and labels in a user's .npy or .npz file."""

from pathlib import Path

from fmengine.data.arrays import Shard
from fmengine.data.npy import npz_keys, open_npy, open_npz
from fmengine.data.splits import SplitChoice, parse_split
from fmengine.errors import FmengineError

IMAGES, LABELS = "images.npy", "labels.npy"

# In order of preference, once any split is taken out of the name. ADM's files have arr_0 and arr_1.
_IMAGE_KEYS = ("images", "arr_0", "x", "image", "imgs", "data")
_LABEL_KEYS = ("labels", "arr_1", "y", "label", "targets")


def read_npy(file: Path, choice: SplitChoice) -> Shard:
    choice.among([None], file)
    labels = file.with_name(LABELS)
    return Shard.checked(file, open_npy(file), open_npy(labels) if file.name == IMAGES and labels.exists() else None)


def read_npz(file: Path, choice: SplitChoice) -> Shard:
    keys = npz_keys(file)
    images = _by_split(keys, (*_IMAGE_KEYS, "")) or ({None: keys[0]} if len(keys) == 1 else {})
    if not images:
        raise FmengineError(f"{file} holds {keys}, and none is called `images` or `arr_0`. Save it under one of those.")
    split = choice.among(images, file)
    label_key = _by_split([key for key in keys if key != images[split]], _LABEL_KEYS).get(split)
    return Shard.checked(file, open_npz(file, images[split]), open_npz(file, label_key) if label_key else None)


def _by_split(keys: list[str], names: tuple[str, ...]) -> dict[str | None, str]:
    parsed = {key: parse_split(key) for key in keys}
    return {split: key for name in reversed(names) for key, (split, rest) in parsed.items() if rest == name}
