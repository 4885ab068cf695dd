"""The networks, each called as `network(x, t, cond=None)`."""

from fmengine.models.build import build_network
from fmengine.models.mlp import MLP
from fmengine.models.network import DTYPES, Network, Workload, network_of, stored_tensors
from fmengine.models.preflight import check_kernels
from fmengine.models.torchcfm_weights import load_torchcfm
from fmengine.models.transformer import Transformer
from fmengine.models.unet import UNet

__all__ = [
    "DTYPES",
    "MLP",
    "Network",
    "Transformer",
    "UNet",
    "Workload",
    "build_network",
    "check_kernels",
    "load_torchcfm",
    "network_of",
    "stored_tensors",
]
