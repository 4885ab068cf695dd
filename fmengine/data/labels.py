"""What names say about samples: their classes, and the training, validation and test splits, which never mix."""

import logging
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fmengine.errors import FmengineError

log = logging.getLogger(__name__)

SPLITS = ("train", "val", "test")
_WORD = re.compile(r"(?<![a-z])(train(?:ing)?|val(?:id|idation)?|test(?:ing)?)(?:set)?(?![a-z])")
_WHOLE_NUMBER = re.compile(r"-?[0-9]{1,18}")


class Labels(NamedTuple):
    numbers: np.ndarray | None = None
    names: tuple[str, ...] = ()
    """Of each number. Empty where the source has bare numbers."""
    why_none: str | None = None
    """If the source looks as if it were meant to have labels."""


NO_LABELS = Labels()


def canonical(name: str) -> str:
    """macOS stores é as two characters and Linux as one; a copy from one to the other must sort the same."""
    return unicodedata.normalize("NFC", name)


def printable(name: str) -> str:
    """Valid Unicode. A file name's bytes that are not UTF-8 are taken for Latin-1."""
    name = re.sub("[\udc80-\udcff]", lambda byte: chr(ord(byte[0]) - 0xDC00), name)
    return canonical(name.encode(errors="replace").decode())


def by_number(name: object) -> str:
    """A key that sorts names by their numbers, padded or not."""
    return re.sub(r"\d+", lambda number: number[0].zfill(20), str(name))


def named(numbers: np.ndarray, names: Sequence[str]) -> Labels:
    """Label i is `names[i]`. Renumbered only to join equal names, and to put whole numbers in numeric order."""
    names = [printable(name) for name in names]
    classes = list(dict.fromkeys(names))
    if all(map(_WHOLE_NUMBER.fullmatch, classes)):
        classes.sort(key=int)
    places = {name: place for place, name in enumerate(classes)}
    return Labels(np.array([places[name] for name in names], np.int64)[numbers], tuple(classes))


def distinct(names: Sequence[object]) -> list[str]:
    """ImageNet has two classes called crane."""
    counts = Counter(map(str, names))
    return [f"{name} ({number})" if counts[str(name)] > 1 else str(name) for number, name in enumerate(names)]


def from_values(values: np.ndarray | Sequence[object], source: object) -> Labels:
    """One class name or number for each sample. Names are numbered as folders of those names would be."""
    try:
        array = np.asarray(values)
    except ValueError:  # lists of several lengths
        array = np.empty(0)
    if array.size == len(values):
        array = array.reshape(-1)
        if array.dtype.kind in "SU":
            texts = np.char.decode(array, "utf-8", "surrogateescape") if array.dtype.kind == "S" else array
            names, numbers = np.unique(texts, return_inverse=True)
            return named(numbers, names.tolist())
        if array.dtype.kind in "biuf" and np.isfinite(array).all() and ((array >= 0) & (array % 1 == 0)).all():
            return Labels(array.astype(np.int64))
    return ignored(source)


def ignored(source: object) -> Labels:
    reason = "not one name or one whole number, 0 or more, for each sample"
    log.warning("Ignoring the labels of %s: they are %s.", source, reason)
    return Labels(why_none=f"the labels of {printable(str(source))} are {reason}")


def parse_split(name: str) -> tuple[str | None, str]:
    """The split that a name speaks of, and the rest of it: `x_train` gives ("train", "x")."""
    name = name.lower()
    match = _WORD.search(name)
    if match is None:
        return None, name
    rest = (name[: match.start()] + name[match.end() :]).strip("_-. ")
    return next(split for split in SPLITS if match[1].startswith(split)), rest


def rival_splits(names: Iterable[str]) -> list[str]:
    """Names that differ only in their split, training first: train2017 and val2017, not bullet_train and test_tube."""
    families: dict[str, dict[str, str]] = defaultdict(dict)
    for name in names:
        split, rest = parse_split(name)
        if split is not None:
            families[re.sub(r"[^a-z]", "", rest)][split] = name
    rivals = max(families.values(), key=len, default={})
    return [rivals[split] for split in SPLITS if split in rivals] if len(rivals) > 1 else []


@dataclass(frozen=True)
class SplitChoice:
    named: str | None = None
    """From a path that ends in `:train`, `:val` or `:test`."""
    held_out: bool = False
    """Whether the default is data never trained on."""

    def among(self, available: Collection[str | None], source: object) -> str | None:
        """None stands for data that belongs to no split."""
        splits = [split for split in SPLITS if split in available]
        if self.named is not None:
            if self.named not in splits:
                raise FmengineError(f"{source} has no {self.named} split; it has {' and '.join(splits) or 'none'}.")
            return self.named
        if self.held_out and (unseen := [split for split in splits if split != "train"]):
            chosen = unseen[0]
        elif None in available:
            return None
        else:
            chosen = splits[0]
        if other := [split for split in splits if split != chosen]:
            log.warning("Reading the %s split of %s. For another, end the path with :%s", chosen, source, other[-1])
        return chosen
