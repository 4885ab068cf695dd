"""Train, sample and score Flow Matching image models."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from fmengine.errors import FmengineError

if TYPE_CHECKING:
    from fmengine.api import fit
    from fmengine.config import load_config
    from fmengine.ode import log_likelihood, solve
    from fmengine.store import load

__all__ = ["FmengineError", "fit", "load", "load_config", "log_likelihood", "solve"]

_HOMES = {"fit": "api", "load": "store", "load_config": "config", "log_likelihood": "ode", "solve": "ode"}


def __getattr__(name: str) -> Any:
    """Import on first use, so that `fmengine --help` and a refused config never wait for torch."""
    if name not in _HOMES:
        raise AttributeError(f"module 'fmengine' has no attribute {name!r}")
    return getattr(import_module(f"fmengine.{_HOMES[name]}"), name)
