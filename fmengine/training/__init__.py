"""Training on DeepSpeed: the step, the loop around it, checkpoints and metrics."""

from fmengine.training.sizing import Layout, choose_layout
from fmengine.training.stopping import TrainingDiverged, TrainingStopped
from fmengine.training.trainer import Learner, train

__all__ = ["Layout", "Learner", "TrainingDiverged", "TrainingStopped", "choose_layout", "train"]
