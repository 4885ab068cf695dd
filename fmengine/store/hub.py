"""Exports published on the Hugging Face Hub."""

import re
from collections.abc import Sequence
from pathlib import Path

from fmengine.config import Config
from fmengine.errors import FmengineError

_FILES = ["manifest.json", "config.json", "ema.safetensors", "solvers.json"]  # data only, never code or pickles
_FILES += ["vae/config.json", "vae/diffusion_pytorch_model.safetensors"]


def locate(name: str | Path, files: Sequence[str] = _FILES) -> Path:
    """The path itself, or the downloaded copy if it can only be a Hub id: a mistyped run is sent nowhere."""
    path = Path(name).expanduser()
    match = re.fullmatch(r"(\w[\w.-]*)/\w[\w.-]*", str(name))
    if not match or Path(match[1]).exists() or match[1] == Path(Config().output_dir).parts[0]:
        return path
    missing = f"{name} is not a folder here"
    try:
        from huggingface_hub import snapshot_download
    except ImportError:
        raise FmengineError(f"{missing}. If it is a Hugging Face id, pip install huggingface_hub.") from None
    try:
        return Path(snapshot_download(str(name), allow_patterns=list(files)))
    except (OSError, ValueError) as error:
        raise FmengineError(
            f"{missing}, nor a Hugging Face model that can be fetched ({type(error).__name__})."
        ) from None
