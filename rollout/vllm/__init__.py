"""weightsync as a weight-transfer backend of vLLM. See docs/vllm.md.

A `Follower` drives the engine from outside (`controls`). Each worker runs a `backend`, which lists the `checkpoint`,
asks vLLM for its `plan`, and runs vLLM's `reload` around a Receiver's swap. The two exchange `messages`.
`local` and `actor` run an engine for the RL job and the benchmark.

Every vLLM process imports this file, whether or not it uses weightsync, so it imports nothing.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from weightsync.rollout.vllm.follower import AsyncFollower, Follower

__all__ = ["AsyncFollower", "Follower"]


def register() -> None:
    """The entry point. vLLM may call it more than once."""
    try:
        from vllm.distributed.weight_transfer import WeightTransferEngineFactory
    except ImportError:  # A vLLM that is too old for any backend must still start.
        return
    if "weightsync" not in WeightTransferEngineFactory._registry:
        WeightTransferEngineFactory.register_engine("weightsync", f"{__name__}.backend", "WeightSyncEngine")


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.follower"), name)
