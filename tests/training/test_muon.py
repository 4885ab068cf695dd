"""Muon on ZeRO's shards, against torch.optim.Muon and against itself on other layouts."""

from itertools import islice
from unittest import mock

import jobs
import pytest
import torch
from jobs import MLP, small, stage

from fmengine import FmengineError
from fmengine.data import training_batches
from fmengine.flow import Draws, build_objective
from fmengine.models import network_of
from fmengine.store import read_model
from fmengine.training.optimizers import orthogonalise
from fmengine.training.settle import settle

MUON = "train.optimizer=muon", "train.muon_learning_rate=3e-3"


@pytest.mark.parametrize("shape", [(16, 72), (72, 16), (8, 40)])
@pytest.mark.parametrize("scale", [1e-9, 1.0, 1e6])
def test_orthogonalising_keeps_the_singular_vectors_and_evens_the_values(shape, scale):
    matrices = scale * torch.randn(3, *shape, generator=torch.Generator().manual_seed(0))
    u, _, vh = torch.linalg.svd(matrices.double(), full_matrices=False)
    core = u.mT @ orthogonalise(matrices, torch.float32).double() @ vh.mT
    values = core.diagonal(dim1=1, dim2=2)
    assert 0.65 < values.min() <= values.max() < 1.25
    torch.testing.assert_close(core, values.diag_embed(), atol=1e-4, rtol=0)


def test_the_ends_and_the_label_table_stay_with_adam(tmp_path):
    kind = network_of(small(tmp_path / "run", "model.num_classes=3"))
    hidden = set(kind.muon_matrices(network := kind.initial()))
    left = {name for name, parameter in network.named_parameters() if parameter.ndim > 1 and parameter not in hidden}
    assert left == {"stem.weight", "head.weight", "labels.weight"}


@pytest.mark.parametrize(("decay", "layout"), [(0, [stage(2)]), (3, [])])
def test_updates_match_torchs_muon_and_adam_after_clipping(tmp_path, decay, layout):
    constant = "train.schedule=constant", "train.warmup_steps=0", "train.batch_size=64", "model.blocks=3"
    config = small(
        tmp_path / "run",
        *MUON,
        *constant,
        "train.max_gradient_norm=0.1",
        f"train.weight_decay={decay}",
        *layout,
        network=MLP,
    )
    jobs.run(2, jobs.train_each, config)

    network, objective = network_of(config).initial(), build_objective(config.flow)
    hidden = network_of(config).muon_matrices(network)
    optimizers = (
        torch.optim.Muon(
            hidden, lr=3e-3, weight_decay=decay, momentum=config.train.muon_momentum, adjust_lr_fn="match_rms_adamw"
        ),
        jobs.adamw(set(network.parameters()) - set(hidden), decay),
    )
    with training_batches(settle(config).dataset, seed=0, batch_size=64) as batches:
        for batch in islice(batches, config.train.steps):
            network.zero_grad()
            objective(network, *next(Draws(config).training([batch]))).mean().backward()
            torch.nn.utils.clip_grad_norm_(network.parameters(), 0.1)
            with mock.patch.object(torch.Tensor, "bfloat16", torch.Tensor.clone):  # as ours on a CPU, in float32
                for optimizer in optimizers:
                    optimizer.step()

    initial, found = network_of(config).initial().state_dict(), read_model(config.output_dir, ema=False).weights
    assert hidden
    for name, expected in network.state_dict().items():
        ours, theirs = found[name] - initial[name], expected - initial[name]
        assert jobs.distance(ours, theirs) < 1e-3, name


def test_muon_is_the_same_run_across_ranks_stages_accumulation_and_resumes(tmp_path):
    alone, moved = tmp_path / "alone", tmp_path / "moved"
    jobs.run(1, jobs.train_each, small(alone, *MUON))
    jobs.run(2, jobs.train_until, small(moved, *MUON, stage(1), "train.micro_batch_size=2"), 2)
    jobs.run(2, jobs.train_until, small(moved, *MUON, stage(3)), 4)
    jobs.run(2, jobs.train_each, small(moved, *MUON, stage(2)))
    jobs.assert_close_run(moved, alone)


def test_muons_momentum_is_not_resumed_as_adams(tmp_path):
    with pytest.raises(FmengineError, match="train.optimizer was 'muon' and is now 'adam'"):
        configs = (small(tmp_path / "run", f"train.optimizer={name}", network=MLP) for name in ("muon", "adam"))
        jobs.run(1, jobs.train_each, *configs)
