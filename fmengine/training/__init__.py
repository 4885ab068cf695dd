"""Training on DeepSpeed: the step, the loop around it, checkpoints and metrics."""

from fmengine.training.cluster import connected
from fmengine.training.run import train
from fmengine.training.sizing import Layout, choose_layout
from fmengine.training.stepper import Stepper
from fmengine.training.stopping import TrainingStopped

__all__ = ["Layout", "Stepper", "TrainingStopped", "choose_layout", "connected", "train"]
