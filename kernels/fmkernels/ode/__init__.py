"""The arithmetic between an ODE solver's evaluations, each piece in one pass over memory. None is differentiable."""

from fmkernels.ode.ops import StageSum, row_dot

__all__ = ["StageSum", "row_dot"]
