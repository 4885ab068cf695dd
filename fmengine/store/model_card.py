"""The README of an export, in the Hugging Face Hub's format. No text of the user's goes into it."""

from fmengine.store.models import StoredModel

_USAGE = """import torch
import fmengine

field = fmengine.load("path/to/this/folder", device="cpu")
x0 = field.prior_std * torch.randn(4, {shape})
x = fmengine.solve(field, x0, solver="multistep", nfe=40{cond}).x"""


def model_card(model: StoredModel, library: str, usage: str | None = None) -> str:
    config, network = model.config, model.config.model
    condition, cond, task = "none", "", "unconditional-image-generation"
    if network.num_classes:
        condition, cond = f"a label from 0 to {network.num_classes - 1}", ", cond=torch.zeros(4, dtype=torch.int64)"
    if side := network.low_resolution_size:
        condition, task = f"a {side} px image in [−1, 1]", "image-to-image"
        cond = f", cond=torch.zeros(4, {config.data.channels}, {side}, {side})"
    facts = {
        "Samples": " × ".join(map(str, config.sample_shape)) + (", in [−1, 1]" if config.data.kind == "images" else ""),
        "Condition": condition,
        "Method": config.flow.method,
        "Parameters": f"{sum(weight.numel() for weight in model.weights.values()):,}",
        "Training": f"{model.step:,} steps of {config.train.batch_size:,} samples; these are the EMA weights",
    }
    usage = usage or _USAGE.format(shape=", ".join(map(str, config.sample_shape)), cond=cond)
    return "\n".join(
        [
            f"---\nlibrary_name: {library}\npipeline_tag: {task}\ntags: [flow-matching]\n---\n",
            "# A Flow Matching model\n",
            "Trained with fmengine, after Lipman et al., arXiv 2210.02747.\n",
            "| | |\n|---|---|",
            *(f"| {name} | {value} |" for name, value in facts.items()),
            f"\n```python\n{usage.strip()}\n```\n",
        ]
    )
