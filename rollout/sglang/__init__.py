"""weightsync as a weight-update handler of SGLang. See docs/sglang.md.

A `Follower` drives the engine from outside. Each scheduler runs the `handler`, which holds a `TracedReceiver`.

Every SGLang process imports this file, whether or not it uses weightsync, so it imports nothing.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from weightsync.rollout.sglang.follower import Follower

__all__ = ["Follower"]

HANDLER = "weightsync"


def register() -> None:
    """The entry point. Handlers belong to platforms, so it hooks the list that all platforms inherit."""
    hooks = import_module("sglang.srt.plugins.hook_registry")
    target = "sglang.srt.platforms.interface.SRTPlatform.get_weight_update_handlers"
    hooks.HookRegistry.register(target, lambda handlers, *_: handlers | {HANDLER: _handle}, hooks.HookType.AFTER)


def _handle(context: Any, payload: dict[str, Any]) -> list[object]:
    import_module(f"{__name__}.handler").handle(context, payload)
    return []  # SGLang takes this to mean that the parameters were written directly.


def __getattr__(name: str) -> object:
    if name != "Follower":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return import_module(f"{__name__}.follower").Follower
