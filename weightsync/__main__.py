"""`python -m weightsync` is the `weightsync` command."""

from weightsync.cli import main

main()
