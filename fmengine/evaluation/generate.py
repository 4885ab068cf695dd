"""`fmengine sample`: from a run to a file of samples."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from fmengine.config import Config
from fmengine.data import Dataset, open_dataset
from fmengine.errors import FmengineError
from fmengine.evaluation.fidelity import psnr, ssim
from fmengine.evaluation.outputs import check_output, grid_columns, write_samples
from fmengine.evaluation.runtime import require_some_solved
from fmengine.evaluation.sampling import Drawn, Sampler, Solver, read_all
from fmengine.evaluation.statistics import Mean
from fmengine.ranks import Ranks


@dataclass
class Generated:
    nfe: Mean = field(default_factory=Mean)
    failed: list[int] = field(default_factory=list)
    """Samples whose solve failed. They are not in the output."""
    psnr: Mean = field(default_factory=Mean)
    ssim: Mean = field(default_factory=Mean)
    seconds: float = 0.0


def open_images_to_enlarge(config: Config, path: str | Path, are_originals: bool) -> Dataset:
    if not config.model.low_resolution_size:
        raise FmengineError("--images and --originals are for super-resolution models.")
    size = config.data.image_size if are_originals else config.model.low_resolution_size
    return open_dataset(path, size, config.data.channels, held_out=True)


def generate(sampler: Sampler, solver: Solver, count: int, out: Path, overwrite: bool = False) -> Generated:
    """Every rank calls this; the first writes. Enlargements of full-sized originals are compared with them."""
    config, images, result = sampler.config, sampler.request.images, Generated()
    check_output(out, config, count, overwrite)

    def tallied() -> Iterator[Drawn]:
        for chunk in sampler.draw(solver, count):
            result.nfe.add(chunk.nfe)
            result.failed += chunk.failed
            if images is not None and images.sample_shape == config.sample_shape and len(chunk.x):
                originals = read_all(images, chunk.indices, sampler.device).x
                result.psnr.add(psnr(chunk.x.to(sampler.device), originals))
                result.ssim.add(ssim(chunk.x.to(sampler.device), originals))
            yield chunk
        require_some_solved(result.nfe.count)

    start = time.perf_counter()
    if Ranks.connected().is_first:
        write_samples(tallied(), out, images, grid_columns(config, count))
    else:
        for _ in tallied():
            pass
    result.seconds = time.perf_counter() - start
    return result
