"""`sample --inpaint`: repaint the white part of a mask, with a model that was never trained to."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional as F

from fmengine import rng
from fmengine.data import Dataset, open_dataset, paired
from fmengine.data.arrays import ArrayDataset
from fmengine.data.matching import open_for_model
from fmengine.errors import FmengineError
from fmengine.evaluation.runtime import Report, default_batch_size
from fmengine.evaluation.sampler import Drawn, Request, Sampler, Start, read_all
from fmengine.flow import DerivedField
from fmengine.ode import Integrator
from fmengine.store import TrainedField

# Near the noise the pull is stiff, and more so for a large image. Without the limit a fixed grid overshoots.
_PULL, _MOST_PULL_SHARE = 4.0, 0.25


class Inpainter(Sampler):
    """The images take turns, so that more samples than images give several paintings of each."""

    takes_fitted_solvers = False
    given: Dataset

    def __init__(self, field: TrainedField, request: Request, batch_size: int | None, images: Any, mask: Any) -> None:
        field.require_velocity("--inpaint")
        if images is None or mask is None:
            raise FmengineError("--inpaint IMAGES and --mask MASK go together. The mask is white where to repaint.")
        if not field.space.shape[1:] or field.config.model.low_resolution_size:
            raise FmengineError("--inpaint needs a model of images or fields, and not one for super-resolution.")
        super().__init__(field, request, batch_size)
        self.batch_size = batch_size or default_batch_size(self.config, self.device, backward=True)
        self.given = _open_images(field, images, request.conditions, with_labels=request.label is None)
        self._masks = _Masks(mask, self.given)
        self.velocity = _Inpainting(self.velocity, field)

    def available(self, count: int) -> int:
        return count

    def solve(self, integrator: Integrator, chunk: range, report: Report | None = None) -> Drawn:
        field, indices = self.field, torch.arange(chunk.start, chunk.stop, device=self.device)
        batch = read_all(self.given, indices % len(self.given), self.device)
        indices = indices[torch.isin(indices % len(self.given), batch.indices)]
        repaint = self._masks.read(batch.indices)
        cond = field.condition.read(batch)
        if self.request.label is not None:
            cond = torch.full_like(indices, field.condition.turns(self.request.label)[0])
        # A VAE would carry what is under the mask into the latents beside it.
        known = field.space.encode(_covered(batch.x, repaint))
        noise = rng.normal(rng.keys(self.request.seed, "sample", 0, indices), field.space.shape)
        assert isinstance(self.velocity, _Inpainting)
        solution = integrator(*self.velocity.start(known, repaint, noise, cond), report)
        drawn, ok = self.drawn(Start(indices, noise, cond), solution), solution.ok
        kept = torch.where(repaint[ok].cpu(), drawn.x, batch.x[ok].cpu())
        is_labelled = self.request.label is not None or batch.labels is not None
        return replace(drawn, x=kept, labels=drawn.labels if is_labelled else None)


class _Inpainting(DerivedField):
    """The kept part follows its own conditional path to the known image, and the model steers the rest to suit it.

    That alone leaves seams. So the rest is also pulled down the gradient of the error with which the model predicts
    the kept part: the reconstruction guidance of Ho et al., arXiv 2204.03458. Both are an ODE, which any solver takes.
    A solver carries one tensor a sample, so `cond` packs the known image, the noise, the mask and the condition.
    """

    def __init__(self, velocity: TrainedField | DerivedField, field: TrainedField) -> None:
        super().__init__(velocity)
        self.evaluations_per_call = getattr(velocity, "evaluations_per_call", 1)
        self._path, self._shape, self._like = field.objective.path, field.space.shape, field.condition.example(1, "cpu")

    def start(self, known: Tensor, repaint: Tensor, noise: Tensor, cond: Tensor | None) -> tuple[Tensor, Tensor]:
        """x0 and `cond` for a solver. A latent is repainted if any of its pixels is."""
        free = F.max_pool2d(repaint.movedim(-1, 1).float(), repaint.shape[1] // self._shape[1]).expand_as(noise)
        alpha, sigma, _, _ = self._along(noise.new_full((1,), self.time_range[0], dtype=torch.float64))
        parts = [known, noise, free, *([] if cond is None else [cond.float().unsqueeze(-1)])]
        x0 = torch.where(free > 0, noise * self.prior_std, alpha * known + sigma * noise)
        return x0, torch.cat([part.flatten(1) for part in parts], 1)

    def forward(self, x: Tensor, t: Tensor, *packed: Tensor) -> Tensor:
        width = 3 * math.prod(self._shape)
        known, noise, free = packed[0][:, :width].unflatten(1, (3, *self._shape)).unbind(1)
        like, rest = self._like, packed[0][:, width:]
        cond = [] if like is None else [rest.reshape(len(x), *like.shape[1:]).to(like.dtype).contiguous()]
        alpha, sigma, d_alpha, d_sigma = self._along(t)
        scale = (sigma * d_alpha - alpha * d_sigma).reciprocal().nan_to_num(0, 0, 0)  # a path may stand still at an end
        with torch.enable_grad():
            x = x.detach().requires_grad_()
            velocity = self.field(x.clone(), t, *cond)  # a user's network may overwrite its argument
            predicted = (sigma * velocity - d_sigma * x) * scale
            (gradient,) = torch.autograd.grad(predicted, x, (known - predicted.detach()) * (1 - free))
        velocity, pull = velocity.detach() * free, gradient.nan_to_num(0, 0, 0) * free
        speed, strength = (torch.linalg.vector_norm(one, dim=(1, 2, 3), keepdim=True) for one in (velocity, pull))
        weight = (_MOST_PULL_SHARE * speed / strength).nan_to_num(0).clamp(max=_PULL)
        return torch.where(free > 0, velocity + weight * pull, d_alpha * known + d_sigma * noise)

    def _along(self, t: Tensor) -> Tensor:
        return torch.stack(self._path(t.double())).float()[..., None, None, None]


class _Masks:
    """One for all images, or one for each, matched as conditions are. They are cropped and resized as images are."""

    def __init__(self, source: Any, images: Dataset) -> None:
        _, height, width = images.sample_shape
        masks = open_dataset(_as_set(source), (height, width), 1, held_out=True, colour_profiles="ignore")
        if not masks.sample_shape[1:]:
            raise FmengineError("The mask is a table. Give a picture, a folder of them, or an array of [N, H, W].")
        if len(masks) not in (1, len(images)) and not (masks.has_file_names and images.has_file_names):
            raise FmengineError(
                f"There are {len(images):,} images and {len(masks):,} masks. Give one, or one for each."
            )
        self._one, self._are_pictures = len(masks) == 1, not isinstance(masks, ArrayDataset)
        try:
            self._source = masks if self._one else paired(images, masks)
        except FmengineError as error:
            raise FmengineError(f"Masks are matched to images as conditions are. {error}") from None
        self._white = np.iinfo(masks.dtype).max if masks.dtype.kind == "u" else 1

    def read(self, positions: Tensor) -> Tensor:
        """bool [N, H, W, 1], true where to repaint."""
        if not len(positions):
            return positions.new_empty(0, *self._source.sample_shape[1:], 1, dtype=torch.bool)
        batch = read_all(self._source, positions * (not self._one), positions.device)
        masks = batch.x if batch.condition is None else batch.condition
        if len(masks) != len(positions):
            raise FmengineError(f"The mask {next(iter(self._source.skipped))!r} cannot be read. Save it again.")
        shades = (masks / self._white).cpu()
        for position, one in zip(positions.tolist(), shades, strict=True):
            if fault := self._fault(one):
                name = "" if self._one else f" of {self._source.name(position) or position!r}"
                raise FmengineError(f"The mask{name} {fault}. Make it {self._white} where to repaint, and 0 elsewhere.")
        return masks > self._white / 2

    def _fault(self, shades: Tensor) -> str | None:
        """Why it cannot be what was meant. One black mask among several leaves its image alone."""
        if shades.max() <= 0.5 and (self._one or shades.any()):
            return "has nothing white, or only lines too thin for the model's size"
        if shades.min() > 0.5 and self._are_pictures:
            return "is all white, as a transparent background also is, so nothing would be kept"
        return "is mostly grey, as a photograph is" if ((shades - 0.5).abs() < 0.375).float().mean() > 0.5 else None


def _as_set(source: Any) -> Any:
    """A lone picture or array as a data set of one, and [N, H, W] with its channel."""
    if isinstance(source, Image.Image):
        return [source]
    if isinstance(source, str | Path) and Path(source).suffix.lower() in (".npy", ".npz"):
        stored = open_dataset(source, held_out=True)
        if not stored.sample_shape[1:]:  # [H, W] reads as a table
            source = read_all(stored, torch.arange(len(stored)), torch.device("cpu")).x.numpy().astype(stored.dtype)
    if not isinstance(source, np.ndarray | Tensor) or source.ndim not in (2, 3):
        return source
    is_one_picture = source.ndim == 3 and source.shape[2] in (1, 3)
    return source[None] if is_one_picture else source.reshape(-1, *source.shape[-2:], 1)


def _open_images(field: TrainedField, source: Any, conditions: Any, with_labels: bool) -> Dataset:
    config = field.config
    if not with_labels:
        config = config.model_copy(update={"model": config.model.model_copy(update={"num_classes": None})})
    images = open_for_model(config, source, conditions)
    if images.encoder:
        raise FmengineError("--inpaint keeps pixels exactly, so it takes the pictures and not their latents.")
    return images


def _covered(stored: Tensor, repaint: Tensor) -> Tensor:
    """With the mean of the kept part in place of the rest."""
    kept = ~repaint
    mean = (stored * kept).sum((1, 2), keepdim=True) / kept.sum((1, 2), keepdim=True).clamp(min=1)
    return torch.where(repaint, mean.to(stored.dtype), stored)
