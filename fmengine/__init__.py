"""Train, sample and score Flow Matching image models."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from fmengine.errors import FmengineError

if TYPE_CHECKING:
    from fmengine.api import distill, fit
    from fmengine.config import load_config
    from fmengine.evaluation.likelihood import likelihood
    from fmengine.evaluation.sample import sample
    from fmengine.evaluation.scores import score
    from fmengine.evaluation.sweep import sweep
    from fmengine.ode.likelihood import log_likelihood
    from fmengine.ode.solve import solve
    from fmengine.store import load
    from fmengine.store.exports import export
    from fmengine.store.imports import import_model

__version__ = "0.3.0"
__all__ = [
    "FmengineError",
    "distill",
    "export",
    "fit",
    "import_model",
    "likelihood",
    "load",
    "load_config",
    "log_likelihood",
    "sample",
    "score",
    "solve",
    "sweep",
]

_HOMES = {
    "distill": "api",
    "export": "store.exports",
    "fit": "api",
    "import_model": "store.imports",
    "likelihood": "evaluation.likelihood",
    "load": "store",
    "load_config": "config",
    "log_likelihood": "ode",
    "sample": "evaluation.sample",
    "score": "evaluation.scores",
    "solve": "ode",
    "sweep": "evaluation.sweep",
}


def __getattr__(name: str) -> Any:
    """Import on first use, so that `fmengine --help` and a refused config never wait for torch."""
    if name not in _HOMES:
        raise AttributeError(f"module 'fmengine' has no attribute {name!r}")
    return globals().setdefault(name, getattr(import_module(f"fmengine.{_HOMES[name]}"), name))
