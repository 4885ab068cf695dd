"""Telling training, validation and test data apart by name, so that they are never mixed."""

import logging
import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from fmengine.errors import FmengineError

log = logging.getLogger(__name__)

SPLITS = ("train", "val", "test")
_WORD = re.compile(r"(?<![a-z])(train(?:ing)?|val(?:id|idation)?|test(?:ing)?)(?:set)?(?![a-z])")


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
