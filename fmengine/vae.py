"""A diffusers `AutoencoderKL`: pictures to latents and back. Only its config and its safetensors file are ever read."""

import hashlib
import json
import math
import os
import re
import shutil
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch import Tensor

from fmengine.config import Encoder
from fmengine.errors import FmengineError
from fmengine.precision import full_float32

FOLDER = "vae"
"""Where a diffusers pipeline keeps its VAE, and so does an export."""
_CONFIG, _WEIGHTS = "config.json", "diffusion_pytorch_model.safetensors"
_PIXELS_AT_ONCE = {"cpu": 2**16, "cuda": 2**21}  # the usual decoder holds about 3 KB for each


class Vae:
    """Always in float32: several published VAEs overflow in 16 bits."""

    def __init__(self, name: str | Path, revision: str | None = None) -> None:
        """`name` is a folder or a Hugging Face id, of a VAE or of a pipeline that has one."""
        self._folder, name, revision = _locate(name, revision)
        try:
            settings = json.loads((self._folder / _CONFIG).read_bytes())
            kind = settings.get("_class_name")
        except (ValueError, AttributeError):
            raise FmengineError(f"{self._folder / _CONFIG} is damaged. Download or save the VAE again.") from None
        if kind != "AutoencoderKL":
            raise FmengineError(f"{name} is of class {kind}. Give an AutoencoderKL, such as stabilityai/sd-vae-ft-ema.")
        # Keys that begin with _ are diffusers' notes, such as the path that it was loaded from.
        self._settings = {key: value for key, value in settings.items() if not key.startswith("_")}
        with (self._folder / _WEIGHTS).open("rb") as file:
            checksum = hashlib.file_digest(file, "sha256")
        checksum.update(json.dumps(self._settings, sort_keys=True).encode())
        self._identity = {"name": name, "revision": revision, "checksum": checksum.hexdigest()}
        self._module: Any = None

    @classmethod
    def of(cls, encoder: Encoder) -> "Vae":
        """The very one that made the latents."""
        name = os.environ.get("FMENGINE_VAE") or encoder.name
        cure = "Put the original back, or set FMENGINE_VAE to the folder of a copy."
        try:
            vae = cls(name, encoder.revision if name == encoder.name else None)
        except FmengineError as error:
            raise FmengineError(f"These latents need their VAE. {str(error).partition('. ')[0]}. {cure}") from None
        if vae._identity["checksum"] != encoder.checksum:
            raise FmengineError(f"{name} has other weights or settings than the VAE that made these latents. {cure}")
        return vae

    @property
    def encoder(self) -> Encoder:
        """What a prepared set and a run record of it."""
        settings = self._loaded().config
        if settings.in_channels not in (1, 3) or settings.out_channels != settings.in_channels:
            raise FmengineError(f"The VAE in {self._folder} is not one of grey or RGB pictures. Give one that is.")
        factor = 2 ** (len(settings.block_out_channels) - 1)
        return Encoder(**self._identity, factor=factor, picture_channels=settings.in_channels)

    @property
    def latent_channels(self) -> int:
        return self._loaded().config.latent_channels

    @torch.no_grad()
    def moments(self, pictures: Tensor) -> Tensor:
        """uint8 NHWC to NHWC latents with each channel's mean, then each one's standard deviation."""
        module, parts, (count, *sides, _) = self._loaded(pictures.device), [], pictures.shape
        if not count:
            latent_sides = (side // self.encoder.factor for side in sides)
            return torch.empty(0, *latent_sides, 2 * self.latent_channels, device=pictures.device)
        with full_float32():
            for some in pictures.split(pictures_at_once(math.prod(sides), module.device)):
                posterior = module.encode(some.to(module.device).permute(0, 3, 1, 2) / 127.5 - 1).latent_dist
                parts.append(torch.cat([posterior.mean, posterior.std], 1).permute(0, 2, 3, 1))
        return torch.cat(parts).to(pictures.device)

    @torch.no_grad()
    def pictures(self, latents: Tensor) -> Tensor:
        """NHWC latents, in the VAE's own units, to uint8 NHWC."""
        module, parts = self._loaded(latents.device), []
        channels, *sides = self.encoder.picture_shape(*latents.shape[1:3])
        if not len(latents):
            return latents.new_empty(0, *sides, channels, dtype=torch.uint8)
        with full_float32():
            for some in latents.split(pictures_at_once(math.prod(sides), module.device)):
                decoded = module.decode(some.to(module.device, torch.float32).permute(0, 3, 1, 2)).sample
                parts.append(((decoded + 1) * 127.5).round().clamp(0, 255).to(torch.uint8).permute(0, 2, 3, 1))
        return torch.cat(parts).contiguous().to(latents.device)

    def check(self) -> None:
        """Raise if it cannot be loaded."""
        self._loaded()

    def copy_to(self, folder: Path) -> None:
        folder.mkdir()
        (folder / _CONFIG).write_text(json.dumps({"_class_name": "AutoencoderKL"} | self._settings, indent=2))
        shutil.copyfile(self._folder / _WEIGHTS, folder / _WEIGHTS)

    def _loaded(self, device: torch.device | None = None) -> Any:
        """Once on a GPU, it stays there."""
        if self._module is None:
            self._module = _load(self._folder)
        if device is not None and device.type != "cpu" and self._module.device != device:
            self._module.to(device)
        return self._module


def pictures_at_once(pixels: int, device: torch.device) -> int:
    return min(max(_PIXELS_AT_ONCE[device.type] // pixels, 1), 64)


def _load(folder: Path) -> Any:
    try:
        from diffusers import AutoencoderKL
    except ModuleNotFoundError:
        raise FmengineError("Latents need diffusers. Run: pip install diffusers") from None
    options = {"use_safetensors": True, "local_files_only": True, "low_cpu_mem_usage": False}
    try:
        with torch.random.fork_rng(devices=[]):  # its layers draw weights before they get their own
            module, report = AutoencoderKL.from_pretrained(str(folder), output_loading_info=True, **options)
        if report["missing_keys"] or report["mismatched_keys"]:
            raise ValueError("its weights do not fit its config")
    except (OSError, ValueError, TypeError, RuntimeError, SafetensorError) as error:
        reason = str(error).strip().partition("\n")[0].rstrip(".")
        raise FmengineError(f"Cannot load the VAE in {folder}: {reason}. Download or save it again.") from None
    return module.float().eval().requires_grad_(False)


def _locate(name: str | Path, revision: str | None) -> tuple[Path, str, str | None]:
    """The folder with its files, and the name and revision that find them again from anywhere."""
    root, is_id = Path(name).expanduser(), re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", str(name))
    if is_id and (revision or not (Path(root.parts[0]).exists() or root.parts[0] == "runs")):
        root = _download(str(name), revision)
        revision = root.name
    else:
        name, revision = root.absolute(), None
    if not root.is_dir():
        raise FmengineError(f"{name} is not a folder. Give a VAE's folder, or an id such as stabilityai/sd-vae-ft-ema.")
    for folder in (root / FOLDER, root):
        if (folder / _CONFIG).is_file() and (folder / _WEIGHTS).is_file():
            return folder, str(name), revision
    raise FmengineError(
        f"{name} has no {_CONFIG} with a {_WEIGHTS}. Pickled weights could run code, so save the VAE with "
        "save_pretrained and give that folder."
    )


def _download(name: str, revision: str | None) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import disable_progress_bars

    files = [f"{folder}{file}" for folder in ("", f"{FOLDER}/") for file in (_CONFIG, _WEIGHTS)]
    try:
        with disable_progress_bars():
            return Path(snapshot_download(name, revision=revision, allow_patterns=files))
    except (OSError, ValueError) as error:
        raise FmengineError(
            f"{name} is not a folder here, nor a Hugging Face model that can be fetched ({type(error).__name__}). "
            "Check its name, and that this machine reaches the Hub."
        ) from None
