"""What travels with a sample: nothing, a named class, a vector or an image."""

import unicodedata
from collections.abc import Collection, Mapping
from typing import Protocol

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fmengine import rng
from fmengine.config import Config
from fmengine.errors import FmengineError
from fmengine.flow.spaces import Space, space_for, space_of
from fmengine.resize import resize

_NAMES_SHOWN = 12


class StoredBatch(Protocol):
    @property
    def x(self) -> Tensor: ...
    @property
    def labels(self) -> Tensor | None: ...
    @property
    def condition(self) -> Tensor | None: ...
    @property
    def indices(self) -> Tensor: ...
    @property
    def step(self) -> int: ...


class Condition:
    """This one is nothing at all: `cond` is None."""

    description = "none"
    shape: tuple[int, ...] | None = None
    """Of one sample's `cond`, as the network sees it."""
    classes: Mapping[str, int] = {}
    """Each trained class's label, by name."""
    source: Space | None = None
    """Where each sample needs a condition from the user: the space that it is given in."""
    droppable = False
    """Whether training leaves it out of some samples, which guidance needs."""

    @property
    def image_channels(self) -> int:
        """Channels that a network reads beside x's."""
        return self.shape[0] if self.shape and self.shape[1:] else 0

    def turns(self, name: str | int | None) -> list[int]:
        """The labels that samples take in turn: that of the class asked for, or all that were trained."""
        if name is not None:
            raise FmengineError("--label needs a model trained with model.num_classes.")
        return []

    def name(self, label: int) -> str:
        return str(label)

    def read(self, batch: StoredBatch) -> Tensor | None:
        return None

    def encode(self, stored: Tensor) -> Tensor:
        """`cond` from values in `source`: uint8 or float images NHWC, or vectors [N, D] in their own units."""
        raise FmengineError("This model takes no vector or image as its condition.")

    def dropped(self, cond: Tensor) -> Tensor:
        """What stands for "no condition"."""
        return torch.zeros_like(cond)

    def example(self, batch: int, device: torch.device | str) -> Tensor | None:
        return None if self.shape is None else torch.zeros(batch, *self.shape, device=device)

    def embedding(self, features: int) -> nn.Module | None:
        """A layer from `cond` to [N, features], unless it is an image."""
        return nn.Linear(self.shape[0], features) if self.shape and not self.shape[1:] else None

    def embedded(self, cond: Tensor | None, t: Tensor, dtype: torch.dtype) -> Tensor:
        """What that layer takes, when its weights have `dtype`."""
        assert cond is not None
        return cond.to(dtype)

    def identities(self, cond: Tensor) -> Tensor:
        """An int64 for each sample, equal where the conditions are."""
        bits = cond.flatten(1).contiguous().view(torch.int32)
        return (bits * rng.keys(0, "identity", 0, torch.arange(bits.shape[1], device=bits.device))).sum(1)

    def check(self, x: Tensor, cond: Tensor | None) -> None:
        """Shapes only: reading a value would stall the device."""
        if self.shape is None:
            if cond is not None:
                raise FmengineError("This model is unconditional; call it without cond.")
            return
        wanted = [len(x), *self.shape]
        if cond is None or not cond.is_floating_point() or cond.dim() != len(wanted) or [*cond.shape[:2]] != wanted[:2]:
            raise FmengineError(
                f"This model takes {self.description}: cond must be floats, {wanted}. field.condition.encode makes it."
            )


class Classes(Condition):
    """`cond` is an int64 label, and the label `count` means none."""

    shape, droppable = (), True

    def __init__(self, count: int, classes: Mapping[str, int], numbered: bool = False) -> None:
        """Version 1 knew classes by number alone. Its runs are `numbered`, and may have no names."""
        self.count, self._numbered = count, numbered or not classes
        self.classes = classes or {str(label): label for label in range(count)}
        self._names = {label: name for name, label in self.classes.items()}
        self.description = f"one of {len(self.classes):,} classes"

    def turns(self, name: str | int | None) -> list[int]:
        if name is not None:
            return [self.label(name)]
        return list(range(self.count)) if self._numbered else sorted(self._names)

    def name(self, label: int) -> str:
        return self._names.get(label, str(label))

    def label(self, name: str | int) -> int:
        """The label of the class of that name. Where no name is a number, a number is a label."""
        text = unicodedata.normalize("NFC", str(name))
        if text in self.classes and not (self._numbered and text.isdecimal()):
            return self.classes[text]
        numbers = {} if self._numbered else {int(one): self.classes[one] for one in self.classes if one.isdecimal()}
        numbers = numbers or {label: label for label in self.turns(None)}
        if text.isdecimal() and int(text[:20]) in numbers:
            return numbers[int(text)]
        known = f"labels 0 to {self.count - 1}" if self._numbered and text.isdecimal() else listed(self.classes)
        raise FmengineError(f"The model has no class {text!r}. It has {known}.")

    def read(self, batch: StoredBatch) -> Tensor | None:
        """Data without classes is taken as unlabelled."""
        return self.dropped(batch.indices) if batch.labels is None else batch.labels

    def dropped(self, cond: Tensor) -> Tensor:
        return torch.full_like(cond, self.count, dtype=torch.int64)

    def example(self, batch: int, device: torch.device | str) -> Tensor | None:
        return torch.zeros(batch, dtype=torch.int64, device=device)

    def embedding(self, features: int) -> nn.Module | None:
        return nn.Embedding(self.count + 1, features)

    def embedded(self, cond: Tensor | None, t: Tensor, dtype: torch.dtype) -> Tensor:
        return self.dropped(t) if cond is None else cond

    def identities(self, cond: Tensor) -> Tensor:
        return cond

    def check(self, x: Tensor, cond: Tensor | None) -> None:
        if cond is not None and (cond.shape != x.shape[:1] or cond.dtype != torch.int64):
            raise FmengineError(f"cond must hold one int64 label a sample, shape [{len(x)}].")


class Paired(Condition):
    """A vector or an image from `data.condition_path`, scaled as data is.

    One more column or channel holds 1, and all is 0 when it is dropped: zeros alone would mean an average condition.
    """

    source: Space
    droppable = True

    def __init__(self, source: Space) -> None:
        self.source, self.shape = source, (source.shape[0] + 1, *source.shape[1:])
        self.description = f"{'an image' if source.shape[1:] else 'a vector'} of {' × '.join(map(str, source.shape))}"

    def read(self, batch: StoredBatch) -> Tensor | None:
        assert batch.condition is not None
        return self.encode(batch.condition)

    def encode(self, stored: Tensor) -> Tensor:
        encoded = self.source.encode(stored)
        return F.pad(encoded, (0, 0) * (encoded.dim() - 2) + (0, 1), value=1.0)


class Shrunk(Paired):
    """Super-resolution: the paired image is the sample's own, made smaller. It is never dropped."""

    droppable = False

    def __init__(self, source: Space) -> None:
        super().__init__(source)
        self.shape, self.description = source.shape, f"{self.description} to enlarge"

    def read(self, batch: StoredBatch) -> Tensor | None:
        return self.encode(resize(batch.x, (self.source.shape[1], self.source.shape[2])))

    def encode(self, stored: Tensor) -> Tensor:
        return self.source.encode(stored)


def condition_of(config: Config) -> Condition:
    model, data = config.model, config.data
    if model.num_classes:
        return Classes(model.num_classes, data.classes, numbered=config.begun_in_format == 1)
    if model.low_resolution_size:
        sides = (round(side * model.low_resolution_size / min(data.sides)) for side in data.sides)
        return Shrunk(space_for((data.channels, *sides), space_of(config).units))
    return Paired(space_for(data.condition.shape, data.condition.units)) if data.condition else Condition()


def listed(names: Collection[str]) -> str:
    shown = ", ".join(map(repr, list(names)[:_NAMES_SHOWN]))
    return shown + (f" and {len(names) - _NAMES_SHOWN:,} more" if len(names) > _NAMES_SHOWN else "")
