"""The calls that join `training`, `evaluation` and `store`."""

from pathlib import Path
from typing import Literal

from torch import nn

from fmengine.config import Config
from fmengine.errors import FmengineError
from fmengine.evaluation import fitted
from fmengine.evaluation.monitor import Monitor
from fmengine.files import is_taken, replacing
from fmengine.store import read_model, write_export
from fmengine.store.model_card import model_card
from fmengine.training import train


def fit(config: Config, network: nn.Module | None = None) -> None:
    """What `fmengine train` does. `network`, any module called as `network(x, t)`, takes the U-Net's place."""
    monitor = Monitor(config)
    train(config, monitor, network=network)
    monitor.draw_curves()


def export(run: str | Path, out: str | Path, kind: Literal["fmengine", "diffusers"] = "fmengine") -> None:
    """The EMA weights with a model card, in a folder that appears only when it is whole."""
    out = Path(out).resolve()
    if is_taken(out):
        raise FmengineError(f"{out} exists. Export to a new or empty folder.")
    model = read_model(run)
    if kind == "diffusers":
        from fmengine.store.diffusers_export import DIFFUSERS_USAGE, write_diffusers

        with replacing(out) as draft:
            draft.mkdir()
            write_diffusers(model, draft)
            (draft / "README.md").write_text(model_card(model, kind, DIFFUSERS_USAGE), "utf-8")
        return
    files = {"README.md": model_card(model, kind)}
    if (solvers := model.folder / fitted.FILE).is_file():
        files[fitted.FILE] = solvers.read_text("utf-8")
    write_export(run, out, files)
