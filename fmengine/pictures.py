"""Pictures of samples, one kind for each space. Figures are made without pyplot, so no global state is involved."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from fmengine.files import replacing

_GAP = 2
_SMALLEST_GRID_SIDE = 512
_CAPTION_HEIGHT, _LEAST_CAPTION_WIDTH = 16, 48
_MOST_CLASS_COLUMNS = 20
_MOST_CHANNELS, _MOST_FIELDS, _MOST_COLUMNS, _MOST_POINTS, _MOST_COLOURS = 8, 8, 6, 20_000, 10


def draw_grid(images: Tensor, file: Path, captions: Sequence[str] = ()) -> None:
    """uint8 NHWC images side by side, small ones enlarged by a whole factor.

    Where the classes take turns, each column holds one class and is headed by its name. Otherwise each image is.
    """
    count, height, width, channels = images.shape
    columns, classes = math.ceil(math.sqrt(count)), len(set(captions))
    if 0 < classes <= _MOST_CLASS_COLUMNS:
        columns = min(count, classes * max(1, round(columns / classes)))
    zoom = max(
        1, min(4, _SMALLEST_GRID_SIDE // (columns * width)), math.ceil(_LEAST_CAPTION_WIDTH / width) * bool(classes)
    )
    each_named = any(caption != captions[place % columns] for place, caption in enumerate(captions))
    header = _CAPTION_HEIGHT * bool(classes and not each_named)
    down, across = height * zoom + _GAP + _CAPTION_HEIGHT * each_named, width * zoom + _GAP
    size = columns * across + _GAP, math.ceil(count / columns) * down + _GAP + header
    sheet = Image.new("L" if channels == 1 else "RGB", size, "white")
    pen = ImageDraw.Draw(sheet)
    font = ImageFont.truetype(Path(matplotlib.get_data_path(), "fonts", "ttf", "DejaVuSans.ttf"), 11)
    for place, image in enumerate(images.squeeze(3).numpy()):
        left, top = place % columns * across + _GAP, (place // columns + 1) * down + header - height * zoom
        sheet.paste(Image.fromarray(image.repeat(zoom, 0).repeat(zoom, 1)), (left, top))
        if each_named or (classes and place < columns):
            text = " ".join(captions[place][:200].split())
            while len(text) > 1 and font.getlength(text) > width * zoom:
                text = text[:-2] + "…"
            pen.text((left + width * zoom // 2, top - 2), text, "black", font, anchor="md")
    sheet.save(file, format="PNG")


def draw_channels(fields: Tensor, file: Path, captions: Sequence[str] = ()) -> None:
    """Float NHWC fields: a column for each of the first few, and a row for each channel, in its own units."""
    values = fields[:_MOST_FIELDS, ..., :_MOST_CHANNELS].numpy()
    count, height, width, channels = values.shape
    aspect = min(max(height / width, 0.25), 2)
    figure, axes = panels(channels, count, 1.4 + 1.2 / count, 1.4 * aspect + 0.3)
    for channel in range(channels):
        row, (low, high) = axes[channel * count :][:count], np.percentile(values[..., channel], (0.5, 99.5))
        for place, panel in enumerate(row):
            shown = panel.imshow(values[place, ..., channel], vmin=low, vmax=high, interpolation="nearest")
            panel.set(xticks=[], yticks=[], title=as_text(captions[place]) if captions and not channel else "")
        row[0].set_ylabel(f"channel {channel}", fontsize=8)
        bar = figure.colorbar(shown, ax=row, aspect=8, pad=0.01)
        bar.set_ticks([low, high], labels=_told_apart(low, high), fontsize=8)
    save(figure, file)


def draw_pairs(rows: Tensor, file: Path, captions: Sequence[str] = ()) -> None:
    """Table rows: each pair of the first few columns, under each column's histogram; two columns as one plane."""
    values, names = rows[:_MOST_POINTS, :_MOST_COLUMNS].numpy(), np.array(captions[:_MOST_POINTS])
    classes = list(dict.fromkeys(names.tolist()))
    groups = {name: values[names == name] for name in classes} if 0 < len(classes) <= _MOST_COLOURS else {"": values}
    count = values.shape[1]
    cells = [(1, 0)] if count == 2 else [(down, across) for down in range(count) for across in range(count)]
    side = math.isqrt(len(cells))
    figure, axes = panels(side, side, *[4.5 if side == 1 else 2.2] * 2)
    for panel, (down, across) in zip(axes, cells, strict=True):
        panel.set_visible(across <= down)
        panel.locator_params(nbins=3 if side > 1 else 6)
        panel.tick_params(labelsize=8)
        panel.set(xlabel=f"column {across}" * (down == count - 1), ylabel=f"column {down}" * (across == 0 < down))
        for name, group in groups.items() if across <= down else ():
            if across == down:
                panel.hist(group[:, down], bins=40, histtype="step", label=as_text(name))
                panel.set_yticks([])
            else:
                panel.scatter(group[:, across], group[:, down], s=3, linewidths=0, alpha=0.6, label=as_text(name))
    if "" not in groups:
        axes[0].legend(fontsize=8, markerscale=3)
    save(figure, file)


def panels(rows: int, columns: int, width: float, height: float, **options: Any) -> tuple[Figure, list[Axes]]:
    figure = Figure(figsize=(columns * width, rows * height), layout="constrained")
    return figure, list(figure.subplots(rows, columns, squeeze=False, **options).flat)


def as_text(name: str) -> str:
    """matplotlib reads $...$ as maths, leaves a label that starts with _ out of the legend, and takes only Unicode."""
    return (" " if name.startswith("_") else "") + name.encode(errors="replace").decode().replace("$", r"\$")


def save(figure: Figure, file: Path) -> None:
    with replacing(file) as draft:
        figure.savefig(draft, dpi=110, format="png")


def _told_apart(low: float, high: float) -> list[str]:
    """With enough digits to show the range, however large the mean."""
    digits = 3 + max(0, round(math.log10(max(abs(low), abs(high)) / (high - low)))) if high > low else 3
    return [f"{value:.{digits}g}" for value in (low, high)]
