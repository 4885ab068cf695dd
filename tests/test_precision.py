"""`full_float32` under each way that PyTorch has of asking for less."""

from contextlib import ExitStack, suppress

import pytest
import torch
from torch import backends

from fmengine.precision import full_float32

OPS = backends.cudnn.conv, backends.cudnn.rnn, backends.cuda.matmul, backends.mkldnn.conv, backends.mkldnn.matmul
LOOSEN = {
    "default": lambda: None,
    "allow_tf32": lambda: setattr(backends.cuda.matmul, "allow_tf32", True),
    "medium": lambda: torch.set_float32_matmul_precision("medium"),
    "one op": lambda: setattr(backends.cuda.matmul, "fp32_precision", "tf32"),
    "all ops": lambda: setattr(backends, "fp32_precision", "tf32"),
}


@pytest.fixture(autouse=True)
def defaults_afterwards():
    yield
    backends.fp32_precision, backends.cudnn.allow_tf32 = "none", True
    torch.set_float32_matmul_precision("highest")
    for op in OPS[2:]:
        op.fp32_precision = "none"


def settings():
    found = [op.fp32_precision for op in OPS]
    for older in (torch.get_float32_matmul_precision, lambda: backends.cudnn.allow_tf32):
        with suppress(RuntimeError):
            found.append(older())
    return found


@pytest.mark.parametrize("way", LOOSEN)
def test_products_are_exact_inside_and_as_they_were_afterwards(way):
    LOOSEN[way]()
    before = settings()
    with full_float32():
        assert {*settings()[:-2]} <= {"ieee", "none"} and settings()[-2:] == ["highest", False]
    assert settings() == before


def test_the_last_to_leave_restores_as_when_two_threads_overlap():
    with ExitStack() as second:
        with full_float32():
            second.enter_context(full_float32())
        assert not backends.cudnn.allow_tf32
    assert backends.cudnn.allow_tf32
