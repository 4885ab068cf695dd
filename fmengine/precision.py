"""What fp32 means: float32 products, never TF32's 10 bits."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch


@contextmanager
def full_float32() -> Iterator[None]:
    """No TF32 in cuDNN or cuBLAS. The process's own settings come back afterwards."""
    # Reading `allow_tf32` raises once the newer switches have been set without it. Writing it keeps both in step.
    cudnn: Any = torch.backends.cudnn
    matmul: Any = torch.backends.cuda.matmul
    loose = [backend for backend, op in ((cudnn, cudnn.conv), (matmul, matmul)) if op.fp32_precision == "tf32"]
    for backend in loose:
        backend.allow_tf32 = False
    try:
        yield
    finally:
        for backend in loose:
            backend.allow_tf32 = True
