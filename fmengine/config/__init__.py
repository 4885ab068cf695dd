"""The typed description of a run, and how it is read."""

from fmengine.config.reading import load_config, parse_config, presets
from fmengine.config.schema import Config, DataConfig, EvalConfig, FlowConfig, Method, ModelConfig, TrainConfig

__all__ = [
    "Config",
    "DataConfig",
    "EvalConfig",
    "FlowConfig",
    "Method",
    "ModelConfig",
    "TrainConfig",
    "load_config",
    "parse_config",
    "presets",
]
