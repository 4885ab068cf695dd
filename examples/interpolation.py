"""Invert two images to their noise, and walk between them. `python examples/interpolation.py RUN IMAGES`."""

import sys
from pathlib import Path

import torch

import fmengine
from fmengine.data import open_dataset, read_batches

field = fmengine.load(sys.argv[1], device="cpu")
channels, height, width = field.space.decoded_shape
(batch,) = read_batches(open_dataset(sys.argv[2], (height, width), channels), [0, 1], 2)

# Inversion: the same ODE, from the data's end to the noise's.
a, b = fmengine.solve(field, field.space.encode(batch.x), time_range=field.time_range[::-1]).x

# Along the sphere, since a straight line passes through noise that is too faint.
angle = torch.cosine_similarity(a.flatten(), b.flatten(), dim=0).acos()
share = torch.linspace(0, 1, 9).view(-1, 1, 1, 1)
noise = (torch.sin((1 - share) * angle) * a + torch.sin(share * angle) * b) / torch.sin(angle)

walk = field.space.decode(fmengine.solve(field, noise).x)
field.space.draw(walk, Path("interpolation.png"))
print(f"The ends are the two images to {(walk[[0, -1]].float() - batch.x).abs().mean():.2f} levels in 255.")
