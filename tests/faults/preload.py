"""What the fork server loads once, so that a player starts in milliseconds."""

import gc
from contextlib import suppress

import torch

import tests.faults.roles  # noqa: F401
import weightsync.cli  # noqa: F401
from weightsync import TransportError
from weightsync.engine import Engine

torch.set_num_threads(1)
with suppress(TransportError):
    Engine("tcp").close()  # Loads libfabric, and leaves no thread behind.
gc.freeze()  # A collection in a player would otherwise copy every page that holds one of torch's objects.
