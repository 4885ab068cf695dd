"""`likelihood --out`: a row for each sample, for finding outliers."""

import csv
import math
import re
import tempfile
from collections.abc import Mapping
from pathlib import Path

from torch import Tensor

from fmengine.data import Dataset
from fmengine.errors import FmengineError
from fmengine.files import refuse_existing, replacing


def check_table(out: Path, overwrite: bool) -> None:
    """Before any solve, so that a refusal costs nothing."""
    if out.suffix.lower() != ".csv" or out.is_dir():
        raise FmengineError(f"--out takes a file called X.csv, not {out}.")
    refuse_existing(out, overwrite)
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=out.parent).close()
    except OSError as error:
        raise FmengineError(f"Cannot write in {out.parent}: {error.strerror}. Choose another --out.") from None


def write_table(out: Path, dataset: Dataset, positions: list[int], columns: Mapping[str, Tensor]) -> None:
    """A value that could not be measured is left empty."""
    names = [_as_text(dataset.name(position)) or str(position) for position in positions]
    cells = [[f"{value:.8g}" if math.isfinite(value) else "" for value in one.tolist()] for one in columns.values()]
    # Excel takes a file for UTF-8 only if it begins with a mark, which other readers are better off without.
    encoding = "utf-8" if all(map(str.isascii, names)) else "utf-8-sig"
    with replacing(out) as draft, draft.open("w", encoding=encoding, errors="backslashreplace", newline="") as file:
        csv.writer(file).writerows([["index", "name", *columns], *zip(positions, names, *cells, strict=True)])


def _as_text(name: str | None) -> str | None:
    """A spreadsheet would run =1+1.png, and make a number of 007 or a date of 1/2. With ./ each is the same path."""
    is_safe = name is None or re.fullmatch(r"[^-=+@\s].*\.[a-zA-Z]\w*(#\d+)?", name, re.DOTALL)
    return name if is_safe else f"./{name}"
