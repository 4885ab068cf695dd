"""From a JSON file, a preset or a dict, and `--set` overrides, to a Config or a message that names the key."""

import copy
import difflib
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from fmengine.config.schema import Config, DataConfig, ModelConfig, Section
from fmengine.errors import FmengineError


def presets() -> dict[str, Path]:
    """The shipped configs: inside the package in a wheel, beside it in a checkout."""
    package = Path(__file__).parents[1]
    return {
        file.stem: file
        for folder in (package.parent / "configs", package / "presets")
        for file in sorted(folder.glob("*.json"))
    }


def load_config(source: str | Path | Mapping[str, Any], overrides: Sequence[str] = ()) -> Config:
    """Take a JSON file, a preset or a dict, then apply `KEY=VALUE` overrides such as `train.steps=100`."""
    before = dict(source) if isinstance(source, Mapping) else _read(source)
    values = copy.deepcopy(before)
    for override in overrides:
        _apply(values, override)
    if not any(override.startswith(("model=", "model.attention_sizes=")) for override in overrides):
        _keep_attention_levels(before, values)
    return parse_config(values)


def _read(source: str | Path) -> dict[str, Any]:
    file = Path(source) if Path(source).is_file() else presets().get(str(source))
    if file is None:
        raise FmengineError(f"{source} is neither a file nor a preset ({', '.join(presets())}).")
    try:
        values = json.loads(file.read_bytes(), object_pairs_hook=_without_repeats)
    except ValueError as error:
        raise FmengineError(f"{file} is not a valid JSON config: {error}") from None
    if not isinstance(values, dict):
        raise FmengineError(f"{file} must hold one JSON object, {{...}}.")
    return {"output_dir": f"runs/{file.stem}", **values}


def _keep_attention_levels(before: dict[str, Any], values: dict[str, Any]) -> None:
    """At an image size whose levels lack the attention sizes, put attention on the levels that had it."""
    try:
        model = ModelConfig.model_validate(values.get("model", {}))
        size = DataConfig.model_validate(values.get("data", {})).image_size
        # The default attention sizes go with the default image size.
        stated = "attention_sizes" in values.get("model", {})
        size_before = DataConfig.model_validate(before.get("data", {}) if stated else {}).image_size
    except ValidationError:
        return  # reported, with its key, when the whole config is checked
    if not set(model.attention_sizes) <= {size >> level for level in range(len(model.multipliers))}:
        scaled = [max(1, side * size // size_before) for side in model.attention_sizes]
        values["model"] = {**values.get("model", {}), "attention_sizes": scaled}


def parse_config(values: dict[str, Any]) -> Config:
    try:
        return Config.model_validate(values)
    except ValidationError as error:
        raise FmengineError("Bad config: " + "; ".join(map(_describe, error.errors()))) from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    names = [name for name, _ in pairs]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise ValueError(f"the key {repeated[0]} is given twice")
    return dict(pairs)


def _apply(values: dict[str, Any], override: str) -> None:
    key, equals, text = override.partition("=")
    if not equals:
        raise FmengineError(f"--set takes KEY=VALUE, not {override!r}.")
    *parents, name = key.split(".")
    for parent in parents:
        values = values.setdefault(parent, {})
        if not isinstance(values, dict):
            raise FmengineError(f"Bad config: cannot set {key}, since {parent} is not a section.")
    # Text stays text where the key takes text: a folder may be called 2024 or 1e3.
    if KEYS.get(key) in (str, str | None) and text != "null":
        values[name] = text
        return
    try:
        values[name] = json.loads(text)
    except ValueError:
        values[name] = text


def _describe(problem: Any) -> str:
    key = ".".join(map(str, problem["loc"]))
    if problem["type"] == "extra_forbidden":
        elsewhere = [known for known in KEYS if known.endswith(f".{problem['loc'][-1]}")]
        near = elsewhere or difflib.get_close_matches(key, KEYS, n=1)
        return f"unknown key {key}" + (f" (did you mean {near[0]}?)" if near else "")
    if problem["type"] == "value_error":
        return str(problem["ctx"]["error"])
    return f"{key}={problem['input']!r}: {problem['msg']}"


def _annotations(section: type[Section], prefix: str = "") -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name, field in section.model_fields.items():
        found[prefix + name] = field.annotation
        if isinstance(field.default, Section):
            found |= _annotations(type(field.default), f"{prefix}{name}.")
    return found


KEYS = _annotations(Config)
