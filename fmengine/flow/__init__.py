"""Paths, objectives and time sampling: tensor maths with no I/O."""

from fmengine.flow.field import VelocityField
from fmengine.flow.guidance import GuidedField
from fmengine.flow.objective import Objective, build_objective
from fmengine.flow.pairs import condition, training_pair
from fmengine.flow.paths import Coefficients, FormulaPath, OTPath, Path, VEPath, VPPath

__all__ = [
    "Coefficients",
    "FormulaPath",
    "GuidedField",
    "OTPath",
    "Objective",
    "Path",
    "VEPath",
    "VPPath",
    "VelocityField",
    "build_objective",
    "condition",
    "training_pair",
]
