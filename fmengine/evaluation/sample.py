"""`fmengine sample`: from a run to samples, in memory or on disk."""

import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fmengine.config.schema import MOST_BATCH, MOST_SAMPLES
from fmengine.errors import FmengineError
from fmengine.evaluation.densities import DensitySampler
from fmengine.evaluation.fitted import fitted_setting
from fmengine.evaluation.inpainting import Inpainter
from fmengine.evaluation.outputs import check_output, write_samples
from fmengine.evaluation.runtime import Kernels, open_field, require_counts, require_some_solved
from fmengine.evaluation.sampler import Drawn, Request, Sampler, Setting, read_all
from fmengine.evaluation.statistics import Mean
from fmengine.ranks import joined
from fmengine.store.guides import open_guide

_DEFAULT_COUNT, _DEFAULT_ROWS = 64, 4096
_SSIM_WINDOW = 11


@dataclass(frozen=True)
class Sampled:
    x: np.ndarray | None
    """As `arr_0` of an .npz: in the data's own units, dtype and axis order. None if they went to `out`."""
    labels: np.ndarray | None
    n: int
    failed: list[int]
    """Samples whose solve failed. They are not in the output."""
    solver: str
    nfe: float
    precision: str
    seconds: float
    psnr: float | None
    ssim: float | None
    log_prob: np.ndarray | None = None
    """If asked for and not written: nats for each sample, in the data's own units."""

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if self.x is None:
            raise FmengineError("These samples went to a file. Leave out `out` to get them in memory.")
        return np.array(self.x, dtype, copy=copy)


def sample(
    run: str | Path,
    out: str | Path | None = None,
    *,
    n: int | None = None,
    solver: str | None = None,
    nfe: int | None = None,
    tol: float | None = None,
    shift: float = 1.0,
    seed: int = 0,
    label: str | int | None = None,
    condition: Any = None,
    originals: Any = None,
    inpaint: Any = None,
    mask: Any = None,
    log_prob: bool = False,
    guide: str | Path | None = None,
    guidance: float = 1.0,
    guidance_interval: tuple[float, float] = (0.0, 1.0),
    precision: str = "auto",
    kernels: Kernels = "auto",
    batch_size: int | None = None,
    overwrite: bool = False,
    network: nn.Module | None = None,
) -> Sampled:
    """What the command does, with its options. Every rank calls this; the first writes."""
    require_counts(MOST_SAMPLES, n=n)
    require_counts(MOST_BATCH, batch_size=batch_size)
    if solver == "fitted" and (shift != 1 or tol is not None):
        raise FmengineError("A fitted solver has its own grid, so it takes no --shift and no --tol.")
    setting = Setting.choose(None if solver in ("fitted", "student") else solver, nfe, tol, shift)
    file = None if out is None else Path(out).expanduser()
    if log_prob and (solver == "fitted" or (file and file.suffix.lower() != ".npz")):
        raise FmengineError("--log-prob needs --out X.npz, and a solver other than a fitted one.")
    if (inpainting := inpaint is not None or mask is not None) and (log_prob or solver == "fitted"):
        raise FmengineError(
            "--inpaint follows another field than the model's: leave out --log-prob and --solver fitted."
        )
    with joined() as ranks:
        field = open_field(run, precision, setting.tolerance, kernels, network)
        if field.config.is_student or solver == "student":
            setting = Setting.for_model(field.config, solver, nfe, tol, shift)
        if log_prob:
            field.require_velocity("--log-prob")
        worse = open_guide(guide, field, guidance != 1, network)
        request = Request(seed, label, guidance, guidance_interval, condition, originals, worse)
        kind = partial(Inpainter, images=inpaint, mask=mask) if inpainting else DensitySampler if log_prob else Sampler
        sampler = kind(field, request, batch_size)
        if solver == "fitted" or (solver is None and shift == 1):
            setting = fitted_setting(sampler, nfe, required=solver == "fitted") or setting
        usual = _DEFAULT_COUNT if field.space.shape[1:] else _DEFAULT_ROWS
        count = sampler.available(n or (len(sampler.given) if sampler.given else usual))
        if file:
            ranks.on_first_rank(lambda: check_output(file, field.space, count, overwrite))
        tally, began = _Tally(sampler), time.perf_counter()
        chunks, x, labels, densities = tally.counted(sampler.draw(setting, count)), None, None, None
        if not file:
            kept = list(chunks)
            x = np.concatenate([field.space.as_saved(chunk.x) for chunk in kept])
            labels = np.concatenate([each.labels.numpy() for each in kept if each.labels is not None] or [np.zeros(0)])
            densities = np.concatenate([np.asarray(chunk.log_prob) for chunk in kept]) if log_prob else None
        elif ranks.is_first:
            write_samples(chunks, file, sampler)
        else:
            deque(chunks, maxlen=0)
    return Sampled(
        x=x,
        labels=labels if labels is not None and len(labels) else None,
        n=tally.nfe.count,
        failed=tally.failed,
        solver=setting.name,
        nfe=tally.nfe.value,
        precision=field.precision,
        seconds=time.perf_counter() - began,
        psnr=tally.psnr.value if tally.psnr.count else None,
        ssim=tally.ssim.value if tally.ssim.count else None,
        log_prob=densities,
    )


class _Tally:
    """Enlargements of 8-bit originals are compared with them."""

    def __init__(self, sampler: Sampler) -> None:
        self._originals = sampler.given if sampler.request.originals is not None else None
        self.nfe, self.psnr, self.ssim = Mean(), Mean(), Mean()
        self.failed: list[int] = []

    def counted(self, chunks: Iterator[Drawn]) -> Iterator[Drawn]:
        for chunk in chunks:
            self.nfe.add(chunk.nfe)
            self.failed += chunk.failed
            if self._originals and len(chunk.x) and chunk.x.dtype == torch.uint8:
                self._compare(chunk.x, read_all(self._originals, chunk.indices, torch.device("cpu")).x)
            yield chunk
        require_some_solved(self.nfe.count)

    def _compare(self, images: Tensor, originals: Tensor) -> None:
        from skimage.metrics import structural_similarity

        self.psnr.add(10 * torch.log10(255**2 / (images.double() - originals.double()).square().mean((1, 2, 3))))
        if min(images.shape[1:3]) >= _SSIM_WINDOW:
            wang = {"channel_axis": 2, "gaussian_weights": True, "use_sample_covariance": False}
            pairs = zip(images.numpy(), originals.numpy(), strict=True)
            self.ssim.add(torch.tensor([structural_similarity(*pair, **wang) for pair in pairs]))
