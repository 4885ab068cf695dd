"""The networks whose features are scored. Each takes uint8 NHWC images."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from urllib.error import URLError

import torch
from torch import Tensor

from fmengine.errors import FmengineError
from fmengine.evaluation.runtime import digest
from fmengine.precision import full_float32
from fmengine.resize import resize

_DINOV2 = {"dinov2": "facebook/dinov2-large"} | {
    f"dinov2-{size}": f"facebook/dinov2-{size}" for size in ("small", "base", "large", "giant")
}
_IMAGENET_MEAN, _IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


@dataclass(frozen=True)
class Features:
    name: str
    identity: str
    """Changes whenever the features would: part of the key of cached statistics."""
    network: Callable[[Tensor], tuple[Tensor, Tensor | None]]
    device: torch.device

    @property
    def metric(self) -> str:
        """Only the standard network's distance may be called FID."""
        return "fid" if self.name == "inception" else "frechet_distance"

    @torch.no_grad()
    def __call__(self, images: Tensor) -> tuple[Tensor, Tensor | None]:
        """Features [N, D], and class logits where the network has them, on the CPU."""
        with full_float32():  # published scores are float32 ones
            rows, logits = self.network(images.to(self.device).permute(0, 3, 1, 2).expand(-1, 3, -1, -1))
        return rows.cpu(), None if logits is None else logits.cpu()


def load_features(name: str, device: torch.device) -> Features:
    """`inception`, `dinov2`, `dinov2-SIZE`, or a DINOv2 model's Hugging Face id or folder."""
    if name != "inception" and name not in _DINOV2 and "/" not in name and not Path(name).is_dir():
        raise FmengineError(
            f"Unknown features {name!r}. Choose inception, {', '.join(_DINOV2)}, a model id or a folder."
        )
    try:
        return _inception(device) if name == "inception" else _dinov2(_DINOV2.get(name, name), device)
    except ModuleNotFoundError as error:
        raise FmengineError(f"Scores need {error.name}. Run: pip install torch-fidelity transformers") from None


def _inception(device: torch.device) -> Features:
    from torch_fidelity.feature_extractor_inceptionv3 import URL_INCEPTION_V3, FeatureExtractorInceptionV3

    try:
        network = FeatureExtractorInceptionV3("inception-v3-compat", ["2048", "logits_unbiased"], verbose=False)
    except URLError as error:
        folder = Path(torch.hub.get_dir()) / "checkpoints"
        raise FmengineError(
            f"Cannot download the Inception weights ({error.reason}). Save {URL_INCEPTION_V3} in {folder}."
        ) from None
    return Features("inception", URL_INCEPTION_V3, network.to(device), device)


def _dinov2(source: str, device: torch.device) -> Features:
    from transformers import AutoConfig, Dinov2Model
    from transformers.utils import logging

    logging.disable_progress_bar()
    try:
        kind = AutoConfig.from_pretrained(source, trust_remote_code=False).model_type
        if kind != "dinov2":
            raise ValueError(f"it is a {kind} model")
        model = Dinov2Model.from_pretrained(source, use_safetensors=True, dtype=torch.float32).eval()
    except (OSError, ValueError) as error:
        raise FmengineError(f"Cannot load DINOv2 from {source}: {str(error).splitlines()[0]}") from None
    identity = f"{source}/{digest(model.state_dict())}"
    model.to(device)
    mean, std = (torch.tensor(values, device=device).view(3, 1, 1) for values in (_IMAGENET_MEAN, _IMAGENET_STD))

    def network(images: Tensor) -> tuple[Tensor, None]:
        pixels = resize(images.permute(0, 2, 3, 1), 224).permute(0, 3, 1, 2) / 255
        return model((pixels - mean) / std).pooler_output, None

    return Features(source, identity, network, device)
