"""The receiving side: `Receiver`, swapping, and the reference rollout."""
