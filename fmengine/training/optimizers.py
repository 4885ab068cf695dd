"""Which optimiser a config asks for, and the parameter groups that it gets."""

import math
from typing import Any

import torch
from torch import nn

from fmengine.config import Config
from fmengine.errors import FmengineError
from fmengine.models import UNet
from fmengine.training.muon import Muon

_ALIGNMENT = 64  # elements; 128 bytes in bf16


def optimizer_class(config: Config) -> type[torch.optim.Optimizer]:
    if config.train.optimizer != "apex-adam":
        return Muon if config.train.optimizer == "muon" else torch.optim.Adam
    try:
        import amp_C  # noqa: F401  (apex's CUDA extension, which a Python-only build lacks)
        from apex.optimizers import FusedAdam
    except ImportError:
        raise FmengineError(
            "train.optimizer=apex-adam needs NVIDIA's apex, built from source with its CUDA extensions or taken from "
            "an NGC image; the `apex` on PyPI is an unrelated package. Install it, or set train.optimizer=adam."
        ) from None
    if not torch.cuda.is_available():
        raise FmengineError("train.optimizer=apex-adam needs a GPU. Set train.optimizer=adam.")
    return FusedAdam


def optimizer_options(config: Config) -> dict[str, Any]:
    options = {"betas": (0.9, config.train.adam_beta2), "eps": 1e-8}
    return options if config.train.optimizer == "apex-adam" else options | {"fused": True}


def parameter_groups(config: Config, network: nn.Module) -> list[dict[str, Any]]:
    """Adam's group, then Muon's if it has one. `peak` is the learning rate that the schedule scales."""
    trained = [parameter for parameter in network.parameters() if parameter.requires_grad]
    # ZeRO packs parameters end to end, so a 3-element bias would cost all after it their 128-bit loads.
    trained.sort(key=lambda parameter: -math.gcd(parameter.numel(), _ALIGNMENT))
    train = config.train
    hidden = set(hidden_matrices(network)) if train.optimizer == "muon" else set()
    muon = {"peak": train.muon_learning_rate, "muon_momentum": train.muon_momentum}
    groups: list[dict[str, Any]] = [
        {"params": [parameter for parameter in trained if parameter not in hidden], "peak": train.learning_rate},
        {"params": [parameter for parameter in trained if parameter in hidden], **muon},
    ]
    return [group for group in groups if group["params"]]


def hidden_matrices(network: nn.Module) -> list[nn.Parameter]:
    """All matrices but embeddings and the two that touch the data, where orthogonalising does harm."""
    embeddings = {module.weight for module in network.modules() if isinstance(module, nn.Embedding)}
    matrices = [p for p in network.parameters() if p.ndim > 1 and p not in embeddings]
    ends = {network.stem.weight, network.head.weight} if isinstance(network, UNet) else {*matrices[:1], *matrices[-1:]}
    return [matrix for matrix in matrices if matrix not in ends]
