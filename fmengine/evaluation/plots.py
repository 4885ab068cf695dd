"""Every figure that is drawn with axes. Figures are made without pyplot, so no window or global state is involved."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter
from torch import Tensor

from fmengine.files import replacing
from fmengine.flow.pixels import quantise

if TYPE_CHECKING:
    from fmengine.evaluation.sweep import Sweep

PLANE_LIMIT = 2.6
_CURVES = {
    "fid": "FID",
    "frechet_distance": "Fréchet distance",
    "adaptive_nfe": "dopri5 evaluations a sample",
}


def plot_training(rows: Sequence[Mapping[str, Any]], file: Path) -> None:
    """The loss, and beside it whichever of the paper's Figs. 5 and 10 the run has logged."""
    extra = [name for name in _CURVES if any(name in row for row in rows)]
    figure, panels = _panels(1, 1 + len(extra), 5.5, 3.6)
    curves = [(0, "loss", "training", "-"), (0, "held_out_loss", "held out, EMA", "o-")]
    for panel, name, label, style in curves + [(1 + index, name, None, "o-") for index, name in enumerate(extra)]:
        if logged := [(row["step"], row[name]) for row in rows if row.get(name) is not None]:
            panels[panel].plot(*zip(*logged, strict=True), style if len(logged) > 1 else "o", label=label, markersize=4)
    for axes, title in zip(panels, ["loss", *map(_CURVES.get, extra)], strict=True):
        axes.set(xlabel="step", ylabel=title)
        axes.grid(alpha=0.3)
    if panels[0].lines:
        panels[0].set_yscale("log")
        panels[0].yaxis.set_major_locator(LogLocator(subs=(1, 2, 3, 5, 7)))
        _plain_numbers(panels[0].yaxis)
        panels[0].legend()
    _save(figure, file)


def plot_sweeps(sweeps: Mapping[str, "Sweep"], file: Path) -> None:
    """A panel for each solver and a line for each run; for a single run, one panel with a line for each solver."""
    points = [(run, point.to_json()) for run, sweep in sweeps.items() for point in sweep.points]
    measures = {"mse": "mean squared error"} | {name: title for name, title in _CURVES.items() if name in points[0][1]}
    solvers = list({point["solver"]: None for _, point in points})
    columns = solvers if len(sweeps) > 1 else [None]
    figure, panels = _panels(len(measures), len(columns), 3.0 if len(columns) > 1 else 6.0, 3.8, sharey="row")
    for place, axes in enumerate(panels):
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
                    label=_text(run) if column else solver,
                )
        axes.set(xlabel="evaluations a sample", xscale="log", title=column or _text(run))
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        _plain_numbers(axes.xaxis)
        axes.grid(alpha=0.3)
        if place % len(columns) == 0:
            axes.set(ylabel=measures[measure], yscale="log" if any(p.get(measure) for _, p in points) else "linear")
    panels[0].legend(fontsize=8)
    _save(figure, file)


def plot_strip(sweep: "Sweep", file: Path) -> None:
    """The same noise through every setting: a row for each solver, and the reference last."""
    rows: dict[str, list[tuple[str, Tensor]]] = {}
    for point in sweep.points:
        rows.setdefault(point.solver.name, []).append((f"{point.nfe:.0f} NFE", point.shown))
    rows["reference"] = [("", sweep.shown)]
    columns = max(map(len, rows.values()))
    figure, panels = _panels(len(rows), columns, 0.65 * len(sweep.shown) + 0.2, 0.95)
    for axes in panels:
        axes.set_axis_off()
    for row, (solver, cells) in enumerate(rows.items()):
        for axes, (cost, x) in zip(panels[row * columns :], cells, strict=False):
            axes.imshow(torch.cat(list(quantise(x.nan_to_num())), dim=1).expand(-1, -1, 3).numpy())
            axes.set_title(f"{solver} {cost}", fontsize=8, pad=2)
    _save(figure, file)


def plot_points(points: Tensor, file: Path) -> None:
    figure, (axes,) = _panels(1, 1, 4.5, 4.5)
    axes.scatter(points[:, 0], points[:, 1], s=2, linewidths=0, alpha=0.7)
    _square(axes)
    _save(figure, file)


def plot_plane(densities: Mapping[float, Tensor], trajectories: Tensor, file: Path) -> None:
    """The density on a grid [y, x] at each time, then trajectories [T, N, 2]: the paper's Fig. 4."""
    figure, panels = _panels(1, len(densities) + 1, 2.5, 2.7)
    for axes, (t, density) in zip(panels, densities.items(), strict=False):
        top = density.nan_to_num().quantile(0.99).item()
        axes.imshow(density, origin="lower", extent=(-PLANE_LIMIT, PLANE_LIMIT) * 2, cmap="magma", vmin=0, vmax=top)
        axes.set_title(f"density at t = {t:.2f}", fontsize=10)
    panels[-1].plot(trajectories[..., 0], trajectories[..., 1], color="0.6", linewidth=0.5, zorder=0)
    panels[-1].scatter(trajectories[-1, :, 0], trajectories[-1, :, 1], s=5, linewidths=0)
    panels[-1].set_title("trajectories", fontsize=10)
    for axes in panels:
        _square(axes)
    _save(figure, file)


def _panels(rows: int, columns: int, width: float, height: float, **options: Any) -> tuple[Figure, list[Axes]]:
    figure = Figure(figsize=(columns * width, rows * height), layout="constrained")
    return figure, list(figure.subplots(rows, columns, squeeze=False, **options).flat)


def _square(axes: Axes) -> None:
    ticks, limits = (-2, 0, 2), (-PLANE_LIMIT, PLANE_LIMIT)
    axes.set(xlim=limits, ylim=limits, xticks=ticks, yticks=ticks, aspect="equal")


def _plain_numbers(axis: Any) -> None:
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    axis.set_minor_formatter(NullFormatter())


def _text(name: str) -> str:
    """matplotlib reads $...$ as maths, and leaves a label that starts with _ out of the legend."""
    return (" " if name.startswith("_") else "") + name.replace("$", r"\$")


def _save(figure: Figure, file: Path) -> None:
    with replacing(file) as draft:
        figure.savefig(draft, dpi=110, format="png")
