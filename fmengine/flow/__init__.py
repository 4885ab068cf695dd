"""Paths, objectives, spaces and conditions: the tensor maths of a flow."""

from fmengine.flow.conditions import Classes, Condition, condition_of
from fmengine.flow.couplings import Draw, Draws
from fmengine.flow.fields import AutoguidedField, DerivedField, GuidedField, VelocityField
from fmengine.flow.jumps import JumpField, Jumps
from fmengine.flow.objectives import Objective, build_objective
from fmengine.flow.paths import Coefficients, FormulaPath, OTPath, Path, VEPath, VPPath
from fmengine.flow.spaces import Latents, Pixels, Space, space_of

__all__ = [
    "AutoguidedField",
    "Classes",
    "Coefficients",
    "Condition",
    "DerivedField",
    "Draw",
    "Draws",
    "FormulaPath",
    "GuidedField",
    "JumpField",
    "Jumps",
    "Latents",
    "OTPath",
    "Objective",
    "Path",
    "Pixels",
    "Space",
    "VEPath",
    "VPPath",
    "VelocityField",
    "build_objective",
    "condition_of",
    "space_of",
]
