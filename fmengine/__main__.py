"""`python -m fmengine`, which is also how torchrun starts a command."""

from fmengine.cli import main

main()
