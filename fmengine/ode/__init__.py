"""A batched ODE integrator and the likelihood built on it. Of a model it knows only `field(x, t)`."""

from fmengine.ode.fitting import SolverFitter, fit_solver
from fmengine.ode.integrator import Integrator, Solution, solve
from fmengine.ode.likelihood import Likelihood, LikelihoodEstimator, log_likelihood
from fmengine.ode.options import ADAPTIVE_SOLVERS, FIXED_SOLVERS, SOLVERS, Options
from fmengine.ode.samples import Samples, Status

__all__ = [
    "ADAPTIVE_SOLVERS",
    "FIXED_SOLVERS",
    "SOLVERS",
    "Integrator",
    "Likelihood",
    "LikelihoodEstimator",
    "Options",
    "Samples",
    "Solution",
    "SolverFitter",
    "Status",
    "fit_solver",
    "log_likelihood",
    "solve",
]
