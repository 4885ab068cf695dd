import math
import threading

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from image_files import global_batches, noise

from fmengine.data import Checkerboard, open_dataset, read_batches, training_batches
from fmengine.data.batches import SampleOrder
from fmengine.errors import FmengineError

IMAGES = noise(21, 6, 6, 3)


@pytest.fixture
def numbered(tmp_path):
    """Each image's label is its position."""
    np.savez(tmp_path / "set.npz", images=IMAGES, labels=np.arange(len(IMAGES)))
    return open_dataset(tmp_path / "set.npz")


@settings(max_examples=30, deadline=None, derandomize=True)
@given(count=st.integers(1, 40), batch_size=st.integers(1, 90), seed=st.integers(0, 2**70))
def test_every_epoch_is_a_permutation_even_when_a_batch_spans_several(count, batch_size, seed):
    order = SampleOrder(count, batch_size, seed)
    steps = range(math.ceil(3 * count / batch_size))
    drawn = np.concatenate([order.positions(step, np.arange(batch_size)) for step in steps])[: 3 * count]
    assert (np.sort(drawn.reshape(3, count)) == np.arange(count)).all()


def test_epochs_and_seeds_shuffle_independently():
    orders = [SampleOrder(2000, 2000, seed).positions(step, np.arange(2000)) for seed in (0, 1) for step in (0, 1)]
    correlations = np.corrcoef([np.arange(2000), *orders]) - np.eye(5)
    assert np.abs(correlations).max() < 0.1


@pytest.mark.parametrize(("world_size", "micro_batch"), [(1, 4), (2, 6), (3, 1)])
def test_a_global_batch_is_the_same_however_it_is_split_or_resumed(numbered, world_size, micro_batch):
    x, labels, _ = global_batches(numbered, 5, 12, flip=True)
    resumed, resumed_labels, _ = global_batches(numbered, 3, 12, world_size, micro_batch, flip=True, start_step=2)
    assert np.array_equal(resumed, x[24:])
    assert resumed_labels == labels[24:]


def test_labels_follow_their_images_and_half_are_mirrored(numbered):
    x, labels, _ = global_batches(numbered, 10, 64, flip=False)
    assert np.array_equal(x, IMAGES[labels])
    flipped, _, _ = global_batches(numbered, 10, 64, flip=True)
    mirrored = (flipped != x).any((1, 2, 3))
    assert np.array_equal(flipped[mirrored], x[mirrored, :, ::-1])
    assert 0.42 < mirrored.mean() < 0.58


def test_read_batches_keeps_the_order_asked_for(numbered):
    wanted = [20, 3, 3, 0, 7]
    batches = list(read_batches(numbered, torch.tensor(wanted), 2))
    assert [batch.indices.tolist() for batch in batches] == [[20, 3], [3, 0], [7]]
    assert np.array_equal(torch.cat([batch.x for batch in batches]), IMAGES[wanted])
    assert not list(read_batches(numbered, [], 2))
    for outside in (-1, 21):
        with pytest.raises(FmengineError, match="has 21 samples"):
            read_batches(numbered, [outside], 2)


def test_a_batch_that_does_not_split_is_refused(numbered):
    with pytest.raises(FmengineError, match="train.batch_size"):
        training_batches(numbered, seed=0, batch_size=10, micro_batch=2, world_size=2)


def test_closing_ends_the_threads_and_leaves_torch_its_own(numbered):
    threads, torch_threads = set(threading.enumerate()), torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        with training_batches(numbered, seed=0, batch_size=4) as batches:
            next(batches)
        assert torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(torch_threads)
    assert set(threading.enumerate()) <= threads


def test_the_checkerboard_is_uniform_on_eight_cells():
    board = Checkerboard()
    points, _, _ = global_batches(board, 4, 8000)
    counts, _, _ = np.histogram2d(*points.T, bins=8, range=[(-2, 2)] * 2)
    dark = np.kron(np.indices((4, 4)).sum(0) % 2 == 0, np.ones((2, 2), bool))
    assert counts[~dark].sum() == 0
    assert counts.sum() == len(points) == len(np.unique(points, axis=0))
    assert np.abs(counts[dark] - 1000).max() < 4 * math.sqrt(1000)
    assert np.array_equal(points[16000:], global_batches(board, 2, 8000, 2, 2000, start_step=2)[0])


def test_the_checkerboard_density_integrates_to_one_and_covers_its_fixed_points():
    axis = torch.arange(-3, 3, 0.125) + 0.0625
    assert Checkerboard.log_density(torch.cartesian_prod(axis, axis)).exp().sum() * 0.125**2 == pytest.approx(1)
    (points,) = read_batches(Checkerboard(), range(65_536), 65_536)
    assert (Checkerboard.log_density(points.x) == -math.log(8)).all()
    assert torch.equal(next(read_batches(Checkerboard(), [9, 5], 2)).x, points.x[[9, 5]])
