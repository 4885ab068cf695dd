"""`fmengine export`: a model's EMA weights, for sharing, with a card in the Hugging Face Hub's format."""

import json
from pathlib import Path
from typing import Literal

from torch import nn

from fmengine.config import DATA_PATHS, Config
from fmengine.errors import FmengineError
from fmengine.files import is_taken, replacing
from fmengine.flow import condition_of, space_of
from fmengine.store.bundle import write_bundle
from fmengine.store.diffusers_export import diffusers_usage, write_diffusers
from fmengine.store.models import SOLVERS_FILE, StoredModel, no_velocity, read_model, with_vae_at
from fmengine.vae import FOLDER, Vae

_USAGE = """import torch
import fmengine
{imports}
field = fmengine.load("path/to/this/folder", device="cpu"{network})
x0 = field.prior_std * torch.randn(4, {shape}){cond}
x = {solve}
samples = field.space.decode(x)  # in the data's own units, with channels last"""


def export(
    run: str | Path,
    out: str | Path,
    format: Literal["fmengine", "diffusers"] = "fmengine",
    *,
    network: nn.Module | None = None,
    network_name: str | None = None,
) -> Path:
    """The folder appears only when it is whole. For a run of your own `network`, the card says how to build it."""
    out = Path(out).expanduser()
    if is_taken(out):
        raise FmengineError(f"{out} exists. Export to a new or empty folder.")
    if format not in ("fmengine", "diffusers"):
        raise FmengineError(f"format must be fmengine or diffusers, not {format!r}.")
    model = read_model(run)
    if network is not None:
        model.check_fits(network)
        network_name = network_name or f"{type(network).__module__}:{type(network).__qualname__}"
    if format == "diffusers":
        if model.config.is_student:
            raise no_velocity(model.folder, "diffusers' scheduler")
        with replacing(out) as draft:
            draft.mkdir()
            write_diffusers(model, draft)
            (draft / "README.md").write_text(_model_card(model, format, diffusers_usage(model.config)), "utf-8")
        return out
    texts = {"README.md": own_card(model, network_name)}
    if (solvers := model.folder / SOLVERS_FILE).is_file():
        texts[SOLVERS_FILE] = solvers.read_text("utf-8")
    encoder = model.config.data.encoder

    def add_vae(folder: Path) -> None:
        """One from the Hub is only named. One from a folder goes along, since nobody else has that folder."""
        if encoder and not encoder.revision:
            Vae.of(encoder).copy_to(folder / FOLDER)

    parts = [("ema", model.weights)]
    write_bundle(out, without_local_details(model.config), model.step, parts, texts=texts, add_files=add_vae)
    return out


def without_local_details(config: Config) -> Config:
    """Paths name users and machines, and DeepSpeed's monitors can hold API keys."""
    if config.data.encoder and not config.data.encoder.revision:
        config = with_vae_at(config, FOLDER)
    return config.model_copy(
        update={
            "output_dir": Config().output_dir,
            "data": config.data.model_copy(update=dict.fromkeys(DATA_PATHS)),
            "train": config.train.model_copy(update={"init_from": None, "wandb_project": None}),
            "eval": config.eval.model_copy(update={"score_features": Config().eval.score_features}),
            "distill": config.distill.model_copy(update={"teacher": None, "guide": None}),
            "deepspeed": {},
        }
    )


def own_card(model: StoredModel, network_name: str | None = None, origin: str | None = None) -> str:
    return _model_card(model, "fmengine", _usage(model.config, network_name), origin)


def _usage(config: Config, network_name: str | None) -> str:
    condition, imports, network, cond = condition_of(config), "", "", ""
    if config.model.kind == "own":
        module, _, name = (network_name or "").partition(":")
        if module == "__main__" or not all(word.isidentifier() for word in f"{module}.{name}".split(".")):
            module, name = "my_network", "MyNetwork"
        imports = f"from {module} import {name.partition('.')[0]}  # its author's: an export holds no code\n"
        network = f", network={name}()"
    if condition.classes:
        cond = "\ncond = torch.full((4,), field.condition.classes[field.class_names[0]])"
    elif source := condition.source:
        (channels, *sides), dtype = source.shape, "" if source.units else ", dtype=torch.uint8"
        cond = f"\ncond = field.condition.encode(torch.zeros(4, {_commas([*sides, channels])}{dtype}))  # give your own"
    passed = ", cond=cond" * bool(cond)
    solve = f'fmengine.solve(field, x0, solver="multistep", nfe=40{passed}).x'
    solve = f"field.sample(x0, nfe=1{passed})" if config.is_student else solve
    return _USAGE.format(imports=imports, network=network, shape=_commas(config.sample_shape), cond=cond, solve=solve)


def _commas(numbers: list[int] | tuple[int, ...]) -> str:
    return ", ".join(map(str, numbers))


def _model_card(model: StoredModel, library: str, usage: str, origin: str | None = None) -> str:
    config, condition = model.config, condition_of(model.config)
    task = "image-to-image" if condition.image_channels else "unconditional-image-generation"
    facts = {
        "Samples": f"{space_of(config).name} of {' × '.join(map(str, config.sample_shape))}",
        "Condition": condition.description,
        "Method": config.flow.method,
        "Parameters": f"{sum(weight.numel() for weight in model.weights.values()):,}",
        "Training": f"{model.step:,} steps of {config.train.batch_size:,} samples; these are the EMA weights",
    }
    if config.is_student:
        facts["Distilled"] = (
            f"for up to {config.distill.most_nfe} evaluations, with guidance {config.distill.guidance:g}"
        )
    if encoder := config.data.encoder:
        facts["VAE"] = f"{encoder.name} at {encoder.revision}" if encoder.revision else f"in `{FOLDER}/`"
    if not model.step:
        del facts["Training"]
        origin = origin or "Trained elsewhere, and imported into fmengine."
    # The user's names stay text: as JSON each is one line, and none can close the block.
    classes = json.dumps(config.data.classes, indent=1, ensure_ascii=False).replace("`", r"\u0060")
    return "\n".join(
        [
            f"---\nlibrary_name: {library}\npipeline_tag: {task}\ntags: [flow-matching]\n---\n",
            "# A Flow Matching model\n",
            f"{origin or 'Trained with fmengine, after Lipman et al., arXiv 2210.02747.'}\n",
            "| | |\n|---|---|",
            *(f"| {name} | {value} |" for name, value in facts.items()),
            f"\n```python\n{usage.strip()}\n```\n",
            *[f"Each class's label:\n\n```json\n{classes}\n```\n"] * bool(config.data.classes),
        ]
    )
