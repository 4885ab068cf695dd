import gc
import os
from pathlib import Path

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is first imported


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs CUDA"))


def pytest_collection_finish():
    gc.freeze()  # DeepSpeed collects at every start, which would walk all that has been imported


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Tests neither read nor fill the user's cache."""
    os.environ["FMENGINE_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    os.environ["FMKERNELS_TUNING_DIR"] = str(tmp_path_factory.mktemp("tuning"))


@pytest.fixture
def device():
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


@pytest.fixture(scope="session")
def shared_data():
    """Real images that cannot ship with the project: $FMENGINE_TEST_DATA, or a folder beside the checkout."""
    folder = Path(os.environ.get("FMENGINE_TEST_DATA", Path(__file__).parents[2] / "shared" / "data"))
    if not folder.is_dir():
        pytest.skip("no real images")
    return folder
