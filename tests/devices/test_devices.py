"""A tensor on the wrong device goes unnoticed on a CPU, so the whole product also runs on a pretend GPU."""

import os
import subprocess
import sys
from pathlib import Path

SCENARIOS = Path(__file__).with_name("on_pretend_gpu.py")


def test_training_and_every_command_keep_to_one_device(tmp_path):
    command = [sys.executable, "-m", "pytest", SCENARIOS, "--tb=short", f"--basetemp={tmp_path}"]
    finished = subprocess.run(command, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stdout + finished.stderr
