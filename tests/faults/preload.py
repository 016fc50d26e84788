"""What the fork server loads once, so that a player starts in milliseconds."""

import gc
import logging
import os
from contextlib import suppress

os.environ["TORCH_CPP_LOG_LEVEL"] = "ERROR"  # Or torch prints a C++ stack whenever the store dies.

import torch

import tests.faults.roles  # noqa: F401
import weightsync.cli  # noqa: F401
from weightsync import TransportError
from weightsync.engine import Engine

logging.getLogger("weightsync").setLevel(logging.ERROR)
torch.set_num_threads(1)
with suppress(TransportError):
    Engine("tcp").close()  # Loads libfabric, and leaves no thread behind.
gc.freeze()  # A collection in a player would otherwise copy every page that holds one of torch's objects.
