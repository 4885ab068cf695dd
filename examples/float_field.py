"""Train on a float field, and get samples back in its own units: `python examples/float_field.py [KEY=VALUE ...]`."""

import sys

import numpy as np

import fmengine

# 512 maps of pressure in pascals and humidity in kg/kg, each a wave with a phase of its own.
phase = (
    np.random.default_rng(0).uniform(0, 2 * np.pi, (512, 1, 1)) + np.linspace(0, 6, 20) + np.linspace(0, 2, 12)[:, None]
)
maps = np.stack([101_325 + 900 * np.sin(phase), 0.008 + 0.002 * np.cos(phase)], axis=1).astype(np.float32)

config = fmengine.load_config("tiny-fast", ["output_dir=runs/maps", "train.steps=200", *sys.argv[1:]])
fmengine.fit(config, dataset=maps)

samples = fmengine.sample("runs/maps", n=32, nfe=10).x
for channel, name in enumerate(["pressure", "humidity"]):
    print(f"{name}: {samples[:, channel].mean():.6g} ± {samples[:, channel].std():.2g}", end=" ")
    print(f"(the data: {maps[:, channel].mean():.6g} ± {maps[:, channel].std():.2g})")
