"""The figures of training and of sweeps."""

import itertools
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter
from torch import Tensor

from fmengine.evaluation.sampler import Sampler
from fmengine.flow import DerivedField, Space
from fmengine.ode import log_likelihood, solve
from fmengine.pictures import as_text, panels, save

if TYPE_CHECKING:
    from fmengine.evaluation.sweep import Sweep

_PLANE_LIMIT, _PLANE_SIDE, _TRAJECTORIES = 2.6, 56, 150
_COSTS = {"nfe": "evaluations a sample", "seconds": "seconds a sample"}
_CURVES = {
    "fid": "FID",
    "frechet_distance": "Fréchet distance",
    "adaptive_nfe": "dopri5 evaluations a sample",
}


def plot_training(rows: Sequence[Mapping[str, Any]], file: Path) -> None:
    """The loss, and beside it whichever of the paper's Figs. 5 and 10 the run has logged."""
    extra = [name for name in _CURVES if any(name in row for row in rows)]
    figure, cells = panels(1, 1 + len(extra), 5.5, 3.6)
    curves = [(0, "loss", "training", "-"), (0, "held_out_loss", "held out, EMA", "o-")]
    curves.append((0, "ema_training_loss", "training data, EMA", "o-"))
    for panel, name, label, style in curves + [(1 + index, name, None, "o-") for index, name in enumerate(extra)]:
        if logged := [(row["step"], row[name]) for row in rows if row.get(name) is not None]:
            cells[panel].plot(*zip(*logged, strict=True), style if len(logged) > 1 else "o", label=label, markersize=4)
    for axes, title in zip(cells, ["loss", *map(_CURVES.get, extra)], strict=True):
        axes.set(xlabel="step", ylabel=title)
        axes.grid(alpha=0.3)
    if cells[0].lines:
        cells[0].set_yscale("log")
        cells[0].yaxis.set_major_locator(LogLocator(subs=(1, 2, 3, 5, 7)))
        _plain_numbers(cells[0].yaxis)
        cells[0].legend()
    save(figure, file)


def plot_sweeps(sweeps: Mapping[str, Any], file: Path) -> None:
    """Error, and any score, against evaluations and against seconds. A student is drawn among its teacher's solvers.

    One model has a line for each solver. Several have a column for each solver, with a line for each model.
    """
    is_one = len({sweep.get("teacher") or run for run, sweep in sweeps.items()}) == 1
    lines: dict[tuple[str, str], list[dict[str, Any]]] = {}
    for run, sweep in sweeps.items():
        for point in sweep["points"]:
            lines.setdefault((run, point["solver"]), []).append(point | {"seconds": 1 / point["images_per_second"]})
    present = {key for points in lines.values() for point in points for key in point}
    measures = {"mse": "mean squared error"} | {name: title for name, title in _CURVES.items() if name in present}
    solvers = [None] if is_one else list({solver: None for _, solver in lines})
    columns = len(_COSTS) if is_one else len(solvers)
    rows = len(measures) * len(_COSTS) * len(solvers) // columns
    figure, cells = panels(rows, columns, 5.0 if is_one else 3.0, 3.8 if is_one else 3.0, sharey="row")
    legend = {}
    for place, (measure, cost, column) in enumerate(itertools.product(measures, _COSTS, solvers)):
        axes = cells[place]
        for number, ((run, solver), points) in enumerate(lines.items()):
            line = sorted((point[cost], point[measure]) for point in points if point.get(measure))
            if line and column in (None, solver):
                colour = f"C{number if is_one else list(sweeps).index(run)}"
                marker, size = ("*", 10) if solver == "student" else ("o", 4)
                (drawn,) = axes.plot(*zip(*line, strict=True), color=colour, marker=marker, markersize=size)
                legend[_line_name(run, solver, len(sweeps)) if is_one else as_text(run)] = drawn
        axes.set(xlabel=_COSTS[cost], xscale="log", title=column)
        _span_costs(axes, [point[cost] for points in lines.values() for point in points], 8 if is_one else 5)
        axes.grid(alpha=0.3)
        if place % columns == 0:
            is_logarithmic = measure == "mse" and any(one["mse"] for points in lines.values() for one in points)
            axes.set(ylabel=measures[measure], yscale="log" if is_logarithmic else "linear")
    if legend:
        figure.legend(legend.values(), legend, loc="outside lower center", ncols=min(len(legend), 7), frameon=False)
    if is_one:
        figure.suptitle(as_text(next(iter(sweeps))))
    save(figure, file)


def _span_costs(axes: Axes, costs: Sequence[float], most_ticks: int) -> None:
    """Alike in every column. matplotlib's own ticks may be too many to read, or none, on so short an axis."""
    margin = max(1.2, math.sqrt(5.5 * min(costs) / max(costs)))  # any factor of 5 holds two of 1, 2 and 5
    low, high = min(costs) / margin, max(costs) * margin
    decades = 10.0 ** np.arange(math.floor(math.log10(low)), math.log10(high))
    for candidates in (np.outer(decades, (1, 2, 5)), np.outer(decades, (1, 3)), decades, decades[::2]):
        if len(ticks := candidates[(low <= candidates) & (candidates <= high)]) <= most_ticks:
            break
    axes.set(xticks=ticks, xlim=(low, high))
    _plain_numbers(axes.xaxis)


def _line_name(run: str, solver: str, runs: int) -> str:
    """A teacher's students are told apart by name, once there are several."""
    return as_text(run) if solver == "student" and runs > 2 else solver


def plot_run(name: str, sampler: Sampler, family: Mapping[str, "Sweep"], folder: Path) -> None:
    """The picture that suits a model and its students, if any does."""
    field = sampler.field
    if field.space.shape[1:]:
        _plot_strip(family, field.space, folder / f"strip-{name}.png")
    elif field.space.shape == (2,) and field.condition.shape is None and not field.config.is_student:
        plot_plane(sampler, folder / f"plane-{name}.png")


def _plot_strip(family: Mapping[str, "Sweep"], space: Space, file: Path) -> None:
    """The same noise through every setting: a row for each solver, a column for each NFE, and the reference last."""
    rows: dict[str, dict[float, Tensor]] = {}
    for run, sweep in family.items():
        for point in sweep.points:
            rows.setdefault(_line_name(run, point.setting.name, len(family)), {})[round(point.nfe)] = point.shown
    reference = next(iter(family.values())).shown
    columns = [*sorted({nfe for row in rows.values() for nfe in row}), math.inf]
    height, width = space.decoded_shape[1:]
    figure, cells = panels(len(rows), len(columns), 0.5 * len(reference) + 0.1, 0.62)
    figure.set_size_inches(figure.get_size_inches() + (0.9, 0.25))  # for the names
    for axes, (solver, nfe) in zip(cells, itertools.product(rows, columns), strict=True):
        if (x := (rows[solver] | {math.inf: reference}).get(nfe)) is not None:
            axes.imshow(torch.cat(list(space.preview(x.nan_to_num())), dim=1).expand(-1, -1, 3).numpy(), aspect="equal")
        axes.set(xticks=[], yticks=[], frame_on=False, box_aspect=height / width / len(reference))
        if nfe == columns[0]:
            axes.set_ylabel(solver, rotation=0, ha="right", va="center", fontsize=9)
    for axes, nfe in zip(cells, columns, strict=False):
        axes.set_title("reference" if nfe == math.inf else f"{nfe} NFE", fontsize=9, y=1.0)
    save(figure, file)


def plot_plane(sampler: Sampler, file: Path) -> None:
    """A 2-D model's exact density on the way from noise to data, then its trajectories: the paper's Fig. 4."""
    field, (start, end), limits = sampler.field, sampler.field.time_range, (-_PLANE_LIMIT, _PLANE_LIMIT)
    centres = ((torch.arange(_PLANE_SIDE, device=sampler.device) + 0.5) / _PLANE_SIDE * 2 - 1) * _PLANE_LIMIT
    points, stopped = torch.cartesian_prod(centres, centres).flip(1), DerivedField(field)
    figure, cells = panels(1, 4, 2.5, 2.7)
    for third, axes in enumerate(cells[:3], 1):
        stopped.time_range = (start, min(end, start + third / 3 * (end - start)))
        log_prob = log_likelihood(stopped, points, "exact", atol=1e-3, rtol=1e-3).log_prob
        density = log_prob.exp().view(_PLANE_SIDE, _PLANE_SIDE).cpu()
        top = density.nan_to_num().quantile(0.99).item()
        axes.imshow(density.numpy(), origin="lower", extent=(*limits, *limits), cmap="magma", vmin=0, vmax=top)
        axes.set_title(f"density at t = {stopped.time_range[1]:.2f}", fontsize=10)
    frames = solve(field, sampler.start(range(_TRAJECTORIES)).x0, "midpoint", nfe=100, trajectory=True).trajectory
    assert frames is not None
    cells[-1].plot(*frames.cpu().unbind(2), color="0.6", linewidth=0.5, zorder=0)
    cells[-1].scatter(frames[-1, :, 0].cpu(), frames[-1, :, 1].cpu(), s=5, linewidths=0)
    cells[-1].set_title("trajectories", fontsize=10)
    for axes in cells:
        axes.set(xlim=limits, ylim=limits, xticks=(-2, 0, 2), yticks=(-2, 0, 2), aspect="equal")
    save(figure, file)


def _plain_numbers(axis: Any) -> None:
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    axis.set_minor_formatter(NullFormatter())
