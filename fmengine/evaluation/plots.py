"""The figures of training and of sweeps."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter
from torch import Tensor

from fmengine.evaluation.sampler import Sampler
from fmengine.flow import DerivedField, Space
from fmengine.ode import log_likelihood, solve
from fmengine.pictures import as_text, panels, save

if TYPE_CHECKING:
    from fmengine.evaluation.sweep import Sweep

_PLANE_LIMIT, _PLANE_SIDE, _TRAJECTORIES = 2.6, 56, 150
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
    """A panel for each solver and a line for each run; for a single run, one panel with a line for each solver."""
    points = [(run, point) for run, sweep in sweeps.items() for point in sweep["points"]]
    measures = {"mse": "mean squared error"} | {name: title for name, title in _CURVES.items() if name in points[0][1]}
    solvers = list({point["solver"]: None for _, point in points})
    columns = solvers if len(sweeps) > 1 else [None]
    figure, cells = panels(len(measures), len(columns), 3.0 if len(columns) > 1 else 6.0, 3.8, sharey="row")
    for place, axes in enumerate(cells):
        measure, column = list(measures)[place // len(columns)], columns[place % len(columns)]
        for run in sweeps:
            for solver in [column] if column else solvers:
                line = sorted(
                    (p["nfe"], p[measure]) for r, p in points if (r, p["solver"]) == (run, solver) and p.get(measure)
                )
                axes.plot(
                    [x for x, _ in line],
                    [y for _, y in line],
                    "o-",
                    markersize=4,
                    label=as_text(run) if column else solver,
                )
        axes.set(xlabel="evaluations a sample", xscale="log", title=column or as_text(run))
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        _plain_numbers(axes.xaxis)
        axes.grid(alpha=0.3)
        if place % len(columns) == 0:
            axes.set(ylabel=measures[measure], yscale="log" if any(p.get(measure) for _, p in points) else "linear")
    cells[0].legend(fontsize=8)
    save(figure, file)


def plot_run(name: str, sampler: Sampler, sweep: "Sweep", folder: Path) -> None:
    """The picture that suits the model, if any does."""
    space = sampler.field.space
    if space.shape[1:]:
        _plot_strip(sweep, space, folder / f"strip-{name}.png")
    elif space.shape == (2,) and sampler.field.condition.shape is None:
        plot_plane(sampler, folder / f"plane-{name}.png")


def _plot_strip(sweep: "Sweep", space: Space, file: Path) -> None:
    """The same noise through every setting: a row for each solver, and the reference last."""
    rows: dict[str, list[tuple[str, Tensor]]] = {}
    for point in sweep.points:
        rows.setdefault(point.setting.name, []).append((f"{point.nfe:.0f} NFE", point.shown))
    rows["reference"] = [("", sweep.shown)]
    columns = max(map(len, rows.values()))
    figure, cells = panels(len(rows), columns, 0.65 * len(sweep.shown) + 0.2, 0.95)
    for axes in cells:
        axes.set_axis_off()
    for row, (solver, shown) in enumerate(rows.items()):
        for axes, (cost, x) in zip(cells[row * columns :], shown, strict=False):
            axes.imshow(torch.cat(list(space.preview(x.nan_to_num())), dim=1).expand(-1, -1, 3).numpy())
            axes.set_title(f"{solver} {cost}", fontsize=8, pad=2)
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
    cells[-1].scatter(*frames[-1].cpu().unbind(1), s=5, linewidths=0)
    cells[-1].set_title("trajectories", fontsize=10)
    for axes in cells:
        axes.set(xlim=limits, ylim=limits, xticks=(-2, 0, 2), yticks=(-2, 0, 2), aspect="equal")
    save(figure, file)


def _plain_numbers(axis: Any) -> None:
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    axis.set_minor_formatter(NullFormatter())
