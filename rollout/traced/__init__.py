"""A Receiver for any engine whose model has `load_weights`.

`receiver` is the main path. It lists the checkpoint's tensors (`catalog`), follows them through the engine's loader
(`recording`), and proves what it saw against real loads (`check`, `probes`), which it then undoes (`state`).
"""

from weightsync.rollout.traced.receiver import TracedReceiver

__all__ = ["TracedReceiver"]
