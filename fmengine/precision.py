"""What fp32 means: float32 products, never TF32's 10 bits or bfloat16's 7."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch

# The settings are the process's, and a reader's thread may be in the VAE while the main one is in another network.
_lock, _holders, _restore = threading.Lock(), 0, ExitStack()


@contextmanager
def full_float32() -> Iterator[None]:
    """The process's own settings come back when the last holder leaves."""
    global _holders
    with _lock:
        _tighten()
        _holders += 1
    try:
        yield
    finally:
        with _lock:
            _holders -= 1
            if not _holders:
                _restore.close()


def _tighten() -> None:
    backends: Any = torch.backends
    ops = backends.cudnn.conv, backends.cudnn.rnn, backends.cuda.matmul, backends.mkldnn.conv, backends.mkldnn.matmul
    if all(op.fp32_precision in ("ieee", "none") for op in ops):
        return
    for op in ops:
        _restore.callback(setattr, op, "fp32_precision", op.fp32_precision)
    # The older switches are kept in step, since reading one that is not raises. If it raises now, it was never used.
    with suppress(RuntimeError):
        _restore.callback(setattr, backends.cudnn, "allow_tf32", backends.cudnn.allow_tf32)
        backends.cudnn.allow_tf32 = False
    with suppress(RuntimeError):
        _restore.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        torch.set_float32_matmul_precision("highest")
    for op in ops:
        op.fp32_precision = "ieee"  # "none", which is what the older ones set, would inherit a global "tf32"
