"""JPEG files for the input benchmarks."""

import os
from pathlib import Path

import numpy as np
from PIL import Image

from harness import ROOT


def find_or_make(scratch: Path) -> tuple[Path, str]:
    """A folder with JPEGs in class folders, and a few words on what they are."""
    imagenet = Path(os.environ.get("FMENGINE_TEST_DATA", ROOT.parent / "shared" / "data")) / "imagenet"
    if imagenet.is_dir():
        return imagenet, "ImageNet files"
    from matplotlib import cbook

    photograph = Image.open(cbook.get_sample_data("grace_hopper.jpg", asfileobj=False))
    folder = scratch / "made" / "portraits"
    folder.mkdir(parents=True)
    corners = np.random.default_rng(0).integers(0, (photograph.width - 500, photograph.height - 375), (64, 2))
    for number, (left, top) in enumerate(corners):
        photograph.crop((left, top, left + 500, top + 375)).save(folder / f"{number}.jpg", quality=95)
    return folder.parent, "500×375 crops of Matplotlib's sample photograph"
