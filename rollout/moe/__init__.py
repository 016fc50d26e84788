"""Dispatch and combine for a mixture of experts, on the transfer engine. See docs/moe.md."""

from weightsync.rollout.moe.exchange import Dispatched, ExpertExchange

__all__ = ["Dispatched", "ExpertExchange"]
