"""What 16-bit arithmetic and a looser tolerance do to the bits per dimension of a published CIFAR-10 model.

The rounding is emulated, so any device will do. Each setting's result is kept, so the study can be stopped and resumed.
"""

import argparse
import json
from pathlib import Path

import numpy as np
import torch
from diffusers import UNet2DModel
from torch import Tensor, nn

import fmengine
from fmengine import rng
from fmengine.data import open_dataset, read_batches
from fmengine.files import replacing
from fmengine.flow import Pixels
from fmengine.flow.objectives import to_velocity
from fmengine.flow.paths import VPPath
from fmengine.precision import full_float32
from study import print_table

MODEL = "google/ddpm-cifar10-32"
PIXELS = Pixels((3, 32, 32))
DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
REFERENCE = ("fp32", 1e-5)
SETTINGS = [REFERENCE, *((precision, tolerance) for precision in ("fp16", "bf16") for tolerance in (1e-3, 1e-4, 1e-5))]
MOST_STEPS = 200
"""A setting that needs more is far slower than the reference, and shows as NaN."""


class RoundedDDPM(nn.Module):
    """The probability flow of the model's 1,000 steps, with every weight, activation and gradient rounded to `dtype`.

    Sums inside a layer stay in float32, as on tensor cores.
    """

    time_range = (0.0, 0.999)

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self.path = VPPath()
        self.network = UNet2DModel.from_pretrained(MODEL, low_cpu_mem_usage=False).eval()
        self.dtype = dtype
        self.network.load_state_dict({name: each.to(dtype) for name, each in self.network.state_dict().items()})
        self.network.to(memory_format=torch.channels_last)
        for module in self.network.modules():
            module.register_forward_hook(lambda _module, _inputs, output: self._round(output))

    def forward(self, x: Tensor, t: Tensor) -> Tensor:
        noise = self.network(self._round(x), 999 - 1000 * t).sample
        return to_velocity("noise", self.path(t.view(-1, 1, 1, 1)), x, noise)

    def _round(self, value: object) -> object:
        """Autograd casts the gradient through the same two types."""
        return value.to(self.dtype).float() if isinstance(value, Tensor) else value


def measure(x: Tensor, precision: str, tolerance: float, out: Path) -> tuple[np.ndarray, np.ndarray]:
    """Each image's bits per dimension and NFE. An image has the same probe in every setting."""
    file = out / f"{precision}-{tolerance:g}-{len(x)}.json"
    if not file.exists():
        field = RoundedDDPM(DTYPES[precision]).to(x.device)
        with full_float32():
            result = fmengine.log_likelihood(field, x, atol=tolerance, rtol=tolerance, max_steps=MOST_STEPS)
        with replacing(file) as draft:
            draft.write_text(json.dumps([PIXELS.bits_per_dim(result.log_prob).tolist(), result.nfe.tolist()]))
    bpd, nfe = json.loads(file.read_text())
    return np.array(bpd), np.array(nfe)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="lossless CIFAR-10, in any form that `train --data` takes")
    parser.add_argument("--images", type=int, default=3, help="how many of them to use")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--out", type=Path, default=Path("runs/study/likelihood_precision"), help="where results stay")
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)

    dataset, device = open_dataset(arguments.data, 32, 3, held_out=True), torch.device(arguments.device)
    (batch,) = read_batches(dataset, torch.arange(arguments.images), arguments.images, device)
    x = PIXELS.encode(batch.x, rng.keys(0, "likelihood", 0, batch.indices))
    reference, _ = measure(x, *REFERENCE, arguments.out)
    rows = []
    for precision, tolerance in SETTINGS:
        bpd, nfe = measure(x, precision, tolerance, arguments.out)
        changes = ", ".join(f"{change:+.4f}" for change in bpd - reference)
        mean = f"{(bpd - reference).mean():+.4f}"
        rows.append([precision, f"{tolerance:.0e}", f"{bpd.mean():.4f}", mean, changes, f"{nfe.mean():.0f}"])
    print_table(["Precision", "Tolerance", "bpd", "Change", "Change for each image", "NFE"], rows)
