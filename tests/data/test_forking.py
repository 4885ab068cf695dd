import subprocess
import sys

import pytest
from PIL import Image

from fmengine.data import dali

PROGRAM = """
import gc, os, signal, sys
from fmengine.data import open_dataset, read_batches

gc.disable()
list(read_batches(open_dataset(sys.argv[1], 8), [0], 1))
if not (child := os.fork()):
    signal.alarm(20)
    gc.collect()
    os._exit(0)
sys.exit(os.waitpid(child, 0)[1])
"""


@pytest.mark.skipif(not dali.is_installed(), reason="needs DALI")
def test_a_forked_worker_does_not_hang_on_its_parents_decoder(tmp_path):
    Image.new("RGB", (16, 16)).save(tmp_path / "a.jpg")
    assert subprocess.run([sys.executable, "-c", PROGRAM, tmp_path], timeout=120).returncode == 0
