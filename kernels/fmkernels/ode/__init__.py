"""The arithmetic between an ODE solver's evaluations, each piece in one pass over memory. None is differentiable."""

from fmkernels.ode.ops import StageSums, compare_with_reference, row_dot

__all__ = ["StageSums", "compare_with_reference", "row_dot"]
