"""The typed description of a run, and how it is read."""

from fmengine.config.reading import changed, data_settings, load_config, load_recipe, migrated, parse_config, presets
from fmengine.config.schema import (
    DATA_PATHS,
    FORMAT_VERSION,
    ConditionData,
    Config,
    DataConfig,
    Encoder,
    EvalConfig,
    FlowConfig,
    Method,
    ModelConfig,
    TrainConfig,
    Units,
)

__all__ = [
    "DATA_PATHS",
    "FORMAT_VERSION",
    "ConditionData",
    "Config",
    "DataConfig",
    "Encoder",
    "EvalConfig",
    "FlowConfig",
    "Method",
    "ModelConfig",
    "TrainConfig",
    "Units",
    "changed",
    "data_settings",
    "load_config",
    "load_recipe",
    "migrated",
    "parse_config",
    "presets",
]
