"""A batched ODE integrator and the likelihood built on it. Of a model it knows only `field(x, t)`."""

from fmengine.ode.fitting import SolverFitter, fit_solver
from fmengine.ode.likelihood import DensityIntegrator, Likelihood, LikelihoodEstimator, Trace, log_likelihood
from fmengine.ode.options import ADAPTIVE_SOLVERS, FIXED_SOLVERS, SOLVERS, Options
from fmengine.ode.samples import Samples, Status
from fmengine.ode.solve import Integrator, Solution, solve

__all__ = [
    "ADAPTIVE_SOLVERS",
    "FIXED_SOLVERS",
    "SOLVERS",
    "DensityIntegrator",
    "Integrator",
    "Likelihood",
    "LikelihoodEstimator",
    "Options",
    "Samples",
    "Solution",
    "SolverFitter",
    "Status",
    "Trace",
    "fit_solver",
    "log_likelihood",
    "solve",
]
