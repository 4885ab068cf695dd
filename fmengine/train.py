"""What a launcher starts: `deepspeed fmengine/train.py --config FILE [--set KEY=VALUE ...]`."""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).resolve().parents[1])  # the package, not its modules
    from fmengine.cli import main

    main(["train", *sys.argv[1:]])
