"""Image to image: learn to colour grey pictures. `python examples/colouring.py PATH/TO/IMAGES [KEY=VALUE ...]`."""

import sys
from pathlib import Path

import numpy as np

import fmengine
from fmengine.data import prepare

# Two arrays whose rows match. Two folders whose file names match would do as well.
for name, channels in (("colour", 3), ("grey", 1)):
    prepare(sys.argv[1], f"runs/colouring-data/{name}", size=16, channels=channels)
colour, grey = (np.load(f"runs/colouring-data/{name}/images.npy") for name in ("colour", "grey"))
unseen = min(64, len(grey) // 4)
np.save(given := Path("runs/colouring-data/given.npy"), grey[unseen:])

settings = ["output_dir=runs/colouring", f"data.condition_path={given}", "train.steps=300", *sys.argv[2:]]
fmengine.fit(fmengine.load_config("tiny-fast", settings), dataset=colour[unseen:])

coloured = fmengine.sample("runs/colouring", condition=grey[:unseen], nfe=20).x
error = np.abs(coloured @ [0.299, 0.587, 0.114] - grey[:unseen, ..., 0]).mean()
print(f"The brightness of {unseen} unseen images is kept to {error:.1f} levels in 255.")
