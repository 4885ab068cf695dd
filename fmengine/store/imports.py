"""`fmengine import`: an export of a model that was trained elsewhere. No code from its files runs."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from fmengine.config import load_recipe
from fmengine.config.reading import data_settings, parse_override
from fmengine.errors import FmengineError
from fmengine.files import is_taken
from fmengine.models import network_of
from fmengine.store.adm_import import read_adm
from fmengine.store.bundle import write_bundle
from fmengine.store.diffusers_import import SETTINGS, WEIGHTS, read_diffusers
from fmengine.store.exports import own_card, without_local_details
from fmengine.store.foreign import refuse
from fmengine.store.hub import locate
from fmengine.store.models import StoredModel


@dataclass(frozen=True)
class Imported:
    path: Path
    notes: list[str]
    """What was read, and all that was taken to be so without being recorded."""


def import_model(
    source: str | Path,
    out: str | Path,
    overrides: Sequence[str] = (),
    *,
    attention_order: Literal["legacy", "new"] | None = None,
) -> Imported:
    """`source` is a diffusers folder or Hub id, or a checkpoint of torchcfm's or flow_matching's U-Net.

    `overrides` are `KEY=VALUE` settings that its files do not record, such as `data.image_size=64`.
    """
    out = Path(out).expanduser()
    if is_taken(out):
        raise FmengineError(f"{out} exists. Import to a new or empty folder.")
    if attention_order not in (None, "legacy", "new"):
        raise FmengineError(f"attention_order must be legacy or new, not {attention_order!r}.")
    given = dict(map(parse_override, overrides))
    if "data.image_size" in given:
        given["data.image_size"] = data_settings(overrides).image_size
    path = _fetch(source)
    if not path.exists():
        raise FmengineError(f"{source} does not exist. Give a checkpoint, a diffusers folder or a Hugging Face id.")
    if path.is_dir() and attention_order:
        raise FmengineError("A diffusers model records its attention in full. Leave out --attention-order.")
    foreign = read_diffusers(path, given) if path.is_dir() else read_adm(path, given, attention_order)

    config = without_local_details(load_recipe(foreign.settings, overrides))
    weights = {name: value.contiguous() for name, value in foreign.weights(config).items()}
    model = StoredModel(config, weights, 0, Path(source))
    model.check_fits(network_of(config).skeleton())
    if broken := [name for name, value in weights.items() if not value.isfinite().all()]:
        refuse(f"its weights are not finite, beginning with our {broken[0]}")
    name = path.name if Path(source).expanduser().exists() else str(source)
    card = own_card(model, origin=" ".join([f"Imported from `{name}`, whose licence it keeps.", *foreign.notes]))
    write_bundle(out, config, 0, [("ema", weights)], texts={"README.md": card})
    return Imported(out, foreign.notes)


def _fetch(source: str | Path) -> Path:
    """A repository may hold the same weights four times, and only one copy is downloaded."""
    for name in (f"{folder}{name}" for name in WEIGHTS for folder in ("unet/", "")):
        path = locate(source, [*SETTINGS, name])
        if (path / name).is_file():
            break
    return path
