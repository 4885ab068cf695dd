"""From a JSON file, a preset or a dict, and `--set` overrides, to a Config or a message that names the key."""

import difflib
import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from fmengine.config.schema import Config, DataConfig, ModelConfig, Section, Suggestions
from fmengine.errors import FmengineError

_MOST_DEPTH = 16
_MOST_SHOWN = 60
_TEXT_KEYS = ("flow.mu", "flow.sigma")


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
    if isinstance(source, Mapping):
        return _overridden(_nested(source), overrides, suggested=False)
    given = Path(source).expanduser()
    file = given if given.is_file() else presets().get(str(source))
    if file is None:
        raise FmengineError(f"{source} is neither a file nor a preset ({', '.join(presets())}).")
    values = _read(file)
    if file.name == "config.json" and any(file.with_name(name).is_file() for name in ("run.json", "manifest.json")):
        # A run's own config means that run, wherever it has been moved or copied since.
        homes = [str(folder) for folder in file.absolute().parents[:3] if (folder / "run.json").is_file()]
        values = migrated(values) | ({"output_dir": homes[0]} if homes else {})
    return _overridden(values, overrides, suggested=file.resolve() in map(Path.resolve, presets().values()))


def load_recipe(values: Mapping[str, Any], overrides: Sequence[str] = ()) -> Config:
    """As `load_config`, for values that we chose and the user did not."""
    return _overridden(_nested(values), overrides, suggested=True)


def data_settings(overrides: Sequence[str]) -> DataConfig:
    """What `KEY=VALUE` overrides say of the data, before there is a config to apply them to."""
    values: dict[str, Any] = {}
    for key, value in map(parse_override, overrides):
        _assign(values, key, value)
    try:
        return DataConfig.model_validate(values.get("data", {}))
    except ValidationError:
        return parse_config({"data": values["data"]}).data  # which names the key


def changed(config: Config, changes: Mapping[str, Any]) -> Config:
    """A checked copy with other values for some dotted keys. They count as suggested, not as the user's."""
    before = config.model_dump(exclude_unset=True)
    values = _nested(before)
    for key, value in changes.items():
        _assign(values, key, value)
    if "model.attention_sizes" not in changes:
        _keep_attention_levels(before, values)
    result = parse_config(values)
    ours = [key for key in _keys_of(values) if not config.states(key) or config.value(key) != result.value(key)]
    result._suggested = Suggestions({key: result.value(key) for key in ours})
    return result


def migrated(values: dict[str, Any]) -> dict[str, Any]:
    """A stored config in today's terms, meaning what it meant to the release that wrote it."""
    if "begun_in_format" in values or not all(isinstance(values.get(name), dict) for name in ("data", "model")):
        return values
    model = values["model"] | ({"time_scale": 10.0} if values["model"].get("kind") == "mlp" else {})
    return values | {"begun_in_format": 1, "data": values["data"] | {"colour_profiles": "ignore"}, "model": model}


def parse_config(values: dict[str, Any]) -> Config:
    try:
        return Config.model_validate(values)
    except ValidationError as error:
        problems = {str(problem["loc"][:2]): _describe(problem) for problem in reversed(error.errors())}
        raise FmengineError("Bad config: " + "; ".join(reversed(problems.values()))) from None


def _read(file: Path) -> dict[str, Any]:
    if file.suffix.lower() in (".yaml", ".yml", ".toml"):
        raise FmengineError(
            f"{file} looks like {'TOML' if file.suffix.lower() == '.toml' else 'YAML'}, and configs are JSON. "
            'Save it as .json, in the form {"train": {"steps": 1000}}.'
        )
    try:
        values = json.loads(file.read_bytes(), object_pairs_hook=_without_repeats)
    except ValueError as error:
        raise FmengineError(f"{file} is not a valid JSON config: {error}") from None
    except RecursionError:
        raise _too_deep() from None
    if not isinstance(values, dict):
        raise FmengineError(f"{file} must hold one JSON object, {{...}}.")
    return {"output_dir": f"runs/{file.stem}", **_nested(values)}


def _overridden(before: dict[str, Any], overrides: Sequence[str], suggested: bool) -> Config:
    values, given = _nested(before), set()
    for override in overrides:
        key, value = parse_override(override)
        _assign(values, key, value)
        given.add(key)

    def is_given(key: str) -> bool:
        return key in given or key.partition(".")[0] in given

    if not is_given("model.attention_sizes"):
        _keep_attention_levels(before, values)
    config = parse_config(values)
    if suggested:
        config._suggested = Suggestions({key: config.value(key) for key in _keys_of(values) if not is_given(key)})
        train, planned_steps = config.train, before.get("train", {}).get("steps", config.train.steps)
        if train.steps <= train.warmup_steps and not is_given("train.warmup_steps"):
            return changed(config, {"train.warmup_steps": train.warmup_steps * train.steps // planned_steps})
    return config


def _nested(values: Mapping[str, Any]) -> dict[str, Any]:
    """A copy in which {"train.steps": 10} has become {"train": {"steps": 10}}."""
    result: dict[str, Any] = {}
    for key, value in sorted(_copied(values).items(), key=lambda item: str(item[0]).count(".")):
        if key in _keys_of(result):
            raise FmengineError(f"Bad config: the key {key} is given twice.")
        _assign(result, str(key), value)
    return result


def _copied(value: Any, depth: int = 0) -> Any:
    if depth > _MOST_DEPTH:
        raise _too_deep()
    if isinstance(value, Section):
        value = value.model_dump(exclude_unset=True)
    if isinstance(value, Mapping):
        return {key: _copied(item, depth + 1) for key, item in value.items()}
    return [_copied(item, depth + 1) for item in value] if isinstance(value, list | tuple) else value


def _too_deep() -> FmengineError:
    return FmengineError(f"Bad config: a value is nested more than {_MOST_DEPTH} deep.")


def _keys_of(values: dict[str, Any]) -> Iterator[str]:
    for name, value in values.items():
        is_section = isinstance(value, dict) and name in _SECTIONS
        yield from (f"{name}.{inner}" for inner in value) if is_section else [name]


def _keep_attention_levels(before: dict[str, Any], values: dict[str, Any]) -> None:
    """At an image size whose levels lack the attention sizes, put attention on the levels that had it."""
    try:
        model = ModelConfig.model_validate(values.get("model", {}))
        levels = model.level_sides(DataConfig.model_validate(values.get("data", {})).sides)
        # The default attention sizes go with the default image size.
        stated = "attention_sizes" in values.get("model", {})
        top = model.level_sides(DataConfig.model_validate(before.get("data", {}) if stated else {}).sides)[0]
    except ValidationError:
        return  # reported, with its key, when the whole config is checked
    if model.kind == "unet" and not set(model.attention_sizes) <= set(levels):
        scaled = [max(1, side * levels[0] // top) for side in model.attention_sizes]
        values["model"] = {**values.get("model", {}), "attention_sizes": scaled}


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    names = [name for name, _ in pairs]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise ValueError(f"the key {repeated[0]} is given twice")
    return dict(pairs)


def parse_override(override: str) -> tuple[str, Any]:
    key, equals, text = override.partition("=")
    if not equals:
        raise FmengineError(f"--set takes KEY=VALUE, not {override!r}.")
    # Text stays text where the key takes text: a folder may be called 2024 or 1e3.
    if (KEYS.get(key) in (str, str | None) or key in _TEXT_KEYS) and text != "null":
        return key, text
    try:
        return key, _copied(json.loads(text))
    except RecursionError:
        raise _too_deep() from None
    except json.JSONDecodeError:
        return key, text
    except ValueError as error:
        raise FmengineError(f"Bad config: {key}: {str(error).removeprefix('Bad config: ')}") from None


def _assign(values: dict[str, Any], key: str, value: Any) -> None:
    *parents, name = key.split(".")
    if len(parents) > _MOST_DEPTH:
        raise _too_deep()
    for parent in parents:
        values = values.setdefault(parent, {})
        if not isinstance(values, dict):
            raise FmengineError(f"Bad config: cannot set {key}, since {parent} is not a section.")
    values[name] = value


def _describe(problem: Any) -> str:
    key = ".".join(map(str, problem["loc"][:2]))
    if problem["type"] == "extra_forbidden":
        near = _nearest_key(key)
        return f"unknown key {key}" + (f" (did you mean {near}?)" if near else "; docs/config.md lists the keys")
    if problem["type"] == "value_error":
        return str(problem["ctx"]["error"])
    shown = repr(problem["input"])
    return f"{key}={shown[:_MOST_SHOWN]}{'...' * (len(shown) > _MOST_SHOWN)}: {problem['msg']}"


def _nearest_key(key: str) -> str | None:
    """The same name elsewhere, one that it abbreviates (lr) or is a word of (size), or a close spelling."""
    section, _, name = key.rpartition(".")
    leaves = sorted(KEYS.keys() - _SECTIONS, key=lambda known: (not known.startswith(f"{section}."), len(known), known))
    words = {known: known.rpartition(".")[2].split("_") for known in leaves}
    guesses = [
        *(known for known in leaves if "_".join(words[known]) == name),
        *(known for known in leaves if len(name) > 1 and "".join(word[0] for word in words[known]) == name),
        *difflib.get_close_matches(key, leaves if section else KEYS, n=1, cutoff=0.8),
        *(known for known in leaves if name in words[known]),
    ]
    return guesses[0] if guesses else None


def _annotations(section: type[Section], prefix: str = "") -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name, field in section.model_fields.items():
        found[prefix + name] = field.annotation
        if isinstance(field.default, Section):
            found |= _annotations(type(field.default), f"{prefix}{name}.")
    return found


KEYS = _annotations(Config)
_SECTIONS = {name for name, field in Config.model_fields.items() if isinstance(field.default, Section)}
