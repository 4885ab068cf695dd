"""Training on DeepSpeed: the step, the loop around it, checkpoints and metrics."""

from fmengine.training.cluster import connected
from fmengine.training.run import train
from fmengine.training.sizing import Layout, choose_layout, count_workload
from fmengine.training.stepper import Stepper
from fmengine.training.stopping import TrainingStopped

__all__ = ["Layout", "Stepper", "TrainingStopped", "choose_layout", "connected", "count_workload", "train"]
