import numpy as np
import pytest
import torch
from image_files import error, global_batches, noise, photographs, read_all
from torch.utils.data import Subset, TensorDataset

from fmengine.data import open_dataset, prepare
from fmengine.errors import FmengineError

X, Y = torch.randn(9, 2, 6, 10, generator=torch.Generator().manual_seed(0)), torch.arange(9) % 3


@pytest.mark.parametrize(
    "source",
    [
        (X.clone().requires_grad_(), Y),
        TensorDataset(X, Y),
        [(x.numpy(), int(y)) for x, y in zip(X, Y, strict=True)],
        [{"image": x, "label": "abc"[y]} for x, y in zip(X, Y, strict=True)],
    ],
)
def test_any_container_trains_and_prepares_as_the_file_would(tmp_path, source):
    np.savez(tmp_path / "set.npz", X, Y)
    expected, labels, _ = global_batches(open_dataset(tmp_path / "set.npz"), 3, 4, flip=True)
    for dataset in (open_dataset(source), open_dataset(prepare(source, tmp_path / "out").out)):
        x, resumed_labels, _ = global_batches(dataset, 2, 4, 2, flip=True, start_step=1)
        assert (np.array_equal(x, expected[4:]), resumed_labels, dataset.axes) == (True, labels[4:], "CHW")
    assert np.array_equal(X, np.load(tmp_path / "set.npz")["arr_0"])  # flipping has not touched the user's tensor


def test_unlabelled_items_rows_and_bfloat16():
    assert open_dataset(TensorDataset(X)).labels is None
    assert np.array_equal(read_all(open_dataset(X.bfloat16())), X.bfloat16().float().permute(0, 2, 3, 1))
    assert read_all(open_dataset([[1.0, 2.0], [3.0, 4.0]])).tolist() == [[1, 2], [3, 4]]
    assert "whole number" in open_dataset(TensorDataset(X, X)).why_unlabelled


def test_torchvisions_image_folder_is_the_folder(tmp_path):
    from torchvision.datasets import ImageFolder

    folder = open_dataset(photographs(tmp_path, 6), 8)
    dataset = open_dataset(ImageFolder(tmp_path), 8)
    assert (dataset.class_names, dataset.labels.tolist()) == (folder.class_names, folder.labels.tolist())
    assert error(read_all(dataset), read_all(folder)) < 0.5
    swapped = open_dataset(Subset(ImageFolder(tmp_path, target_transform=lambda label: 1 - label), [0, 5]), 8)
    assert (swapped.labels.tolist(), swapped.class_names) == ([1, 0], ())
    swapped = open_dataset(ImageFolder(tmp_path, target_transform=lambda label: 1 - label), 8)
    assert (swapped.labels.tolist(), swapped.class_names) == ([1, 1, 1, 0, 0, 0], ())


def test_the_fingerprint_follows_the_items_unless_they_are_random():
    class Augmented(TensorDataset):
        def __getitem__(self, position):
            return X[position] + torch.randn(())

    assert open_dataset(Augmented(X)).fingerprint == open_dataset(Augmented(X)).fingerprint
    assert open_dataset(TensorDataset(X)).fingerprint != open_dataset(TensorDataset(X + 1)).fingerprint


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (iter(X), "by position"),
        ([], "no samples"),
        (TensorDataset(X, Y, Y), "3 values an item"),
        ([{"pixels": X[0]}], "Call the sample"),
        (["a.jpg"], "Save real numbers"),
        ([X[0], X[1, :, :5]], "item 1"),
        ([noise(8, 8, 3), noise(8, 8, 3) / 255], "item 1"),
    ],
)
def test_other_objects_get_a_message(source, message):
    with pytest.raises(FmengineError, match=message):
        read_all(open_dataset(source))
