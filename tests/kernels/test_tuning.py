"""Stored launch settings reach the kernels, and every setting that a sweep may store is right."""

from dataclasses import asdict

import pytest
import torch

import fmkernels
from fmkernels import tuning
from fmkernels.attention import race_problem
from fmkernels.attention.settings import FORWARD
from fmkernels.fp8_conv import fp8_conv3x3, has_fp8
from fmkernels.runtime import record_launches
from fmkernels.tuning import Table, entry_name, table_path, trying

PROBLEM = (256, 64, torch.bfloat16)
ENTRY = entry_name(FORWARD.name, PROBLEM)


def forget_stored_table():
    tuning._stored_table.cache_clear()
    tuning._stored_settings.cache_clear()


@pytest.fixture
def fresh_process(tmp_path, monkeypatch):
    monkeypatch.setenv("FMKERNELS_TUNING_DIR", str(tmp_path))
    forget_stored_table()
    yield
    forget_stored_table()


def launched_tiles():
    with record_launches() as launches:
        fmkernels.packed_attention(torch.empty(1, 256, 192, dtype=torch.bfloat16, device="meta"), 1, "triton")
    return [launches[0].kwargs[name] for name in ("ROWS", "STEP", "num_warps", "num_stages")]


def test_a_stored_setting_reaches_the_launch(fresh_process):
    Table({ENTRY: {"rows": 64, "step": 32, "warps": 4, "stages": 3}}).write(table_path())
    assert launched_tiles() == [64, 32, 4, 3]
    with trying(Table()):
        assert launched_tiles() == [128, 64, 8, 3]


def test_a_setting_that_the_kernel_does_not_offer_is_ignored(fresh_process):
    Table({ENTRY: {"rows": 48, "step": 32, "warps": 4, "stages": 3}}).write(table_path())
    assert FORWARD(*PROBLEM) == FORWARD.default(*PROBLEM)


@pytest.mark.parametrize("text", ["", "[]", '{"version": 1}', '{"version": 2, "settings": {}, "library_wins": {}}'])
def test_a_damaged_table_is_named(fresh_process, text):
    table_path().write_text(text)
    with pytest.raises(ValueError, match=f"{table_path().name}.*Delete it"):
        launched_tiles()


@pytest.mark.parametrize("compiled", [False, True])
def test_auto_leaves_to_sdpa_only_what_it_won(fresh_process, monkeypatch, device, compiled):
    monkeypatch.setitem(fmkernels.attention.__globals__, "use_triton", lambda backend, x: True)  # as on a GPU
    Table(library_wins={"attention": [race_problem(4, 32, torch.float32, False)]}).write(table_path())
    packed = fmkernels.packed_attention
    packed = torch.compile(packed, fullgraph=True, backend="eager", dynamic=True) if compiled else packed

    def runs_ours(tokens, backend="auto", training=False):
        with record_launches() as launches:
            packed(torch.randn(1, tokens, 96, device=device, requires_grad=training), 1, backend)
        return bool(launches)

    assert not runs_ours(4)
    assert runs_ours(5) and runs_ours(4, "triton") and runs_ours(4, training=True)


@pytest.mark.parametrize(
    "function, shapes",
    [
        (lambda qkv: fmkernels.packed_attention(qkv, 1, "triton"), [(1, 130, 96)]),
        (lambda x, weight: fp8_conv3x3(x, weight, backend="triton"), [(2, 32, 5, 5), (32, 32, 3, 3)]),
    ],
    ids=["attention", "fp8_conv"],
)
def test_every_candidate_gives_the_default_result(device, function, shapes):
    if len(shapes) == 2 and not has_fp8(device):
        pytest.skip("needs FP8 tensor cores")
    torch.manual_seed(0)
    inputs = [torch.randn(shape, device=device).half().requires_grad_() for shape in shapes]

    def results(settings):
        with trying(Table(settings)) as trial:
            out = function(*inputs)
            return trial.asked, [out, *torch.autograd.grad(out, inputs, out.detach().sin())]

    asked, expected = results({})
    for candidates in zip(*(tunable.candidates(*problem) for tunable, problem in asked.values()), strict=True):
        for got, want in zip(results(dict(zip(asked, map(asdict, candidates), strict=True)))[1], expected, strict=True):
            assert (got - want).float().norm() < 3e-3 * want.float().norm()
