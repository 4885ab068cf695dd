from types import SimpleNamespace

import pytest
import torch
from scipy import stats
from torchcfm.optimal_transport import OTPlanSampler

from fmengine import load_config, rng
from fmengine.data import Checkerboard
from fmengine.flow import Draws

SIZE = 64
TABLE = ["data.kind=table", "data.channels=2"]


def batches(step=0, parts=1, **beside):
    points = Checkerboard.draw(rng.keys(0, "points", step, torch.arange(SIZE)))
    return [
        SimpleNamespace(x=points[some], indices=some, step=step, **{key: all[some] for key, all in beside.items()})
        for some in torch.arange(SIZE).chunk(parts)
    ]


def drawn(settings, *batches):
    draws = Draws(load_config("checkerboard", [f"train.batch_size={SIZE}", *settings]))
    columns = zip(*draws.training(batches), strict=True)
    return [None if column[0] is None else torch.cat(column) for column in columns]


def test_stratified_times_fill_every_interval_once_and_reach_every_place():
    times = torch.stack([drawn(["flow.stratified_time=true"], *batches(step, 2))[2] for step in range(100)])
    assert ((times * SIZE).floor().sort().values == torch.arange(SIZE)).all()
    assert stats.kstest(times[:, :8].flatten(), "uniform").pvalue > 0.01  # the first of eight ranks


@pytest.mark.parametrize("step", range(3))
@pytest.mark.parametrize("parts", [1, 4])
def test_minibatch_ot_is_torchcfms_exact_plan(step, parts):
    noise, data, *_ = drawn([], *batches(step))
    plan = OTPlanSampler("exact").get_map(data.double(), noise.double())
    x0, x1, *_ = drawn(["flow.coupling=ot"], *batches(step, parts))
    assert torch.equal(x1, data) and torch.equal(x0, noise[plan.argmax(1)])


@pytest.mark.parametrize("kind", ["classes", "vectors"])
def test_noise_never_moves_between_conditions(kind):
    labels = torch.arange(SIZE) % 3
    settings = [*TABLE, "model.num_classes=3"]
    if kind == "vectors":
        units = '{"dtype": "float32", "axes": "D", "mean": [0], "std": [1]}'
        settings = [*TABLE, f'data.condition={{"shape": [1], "units": {units}}}']
    given = batches(labels=labels, condition=labels[:, None].float())
    (noise, *_), (x0, _, _, cond) = drawn(settings, *given), drawn([*settings, "flow.coupling=ot"], *given)
    sources = (x0[:, None] == noise).all(2).float().argmax(1)
    assert sorted(sources.tolist()) == list(range(SIZE)) and (sources != torch.arange(SIZE)).sum() > SIZE // 2
    assert torch.equal(cond[sources], cond) and len(cond.unique(dim=0)) == 4  # three, and the dropped ones
