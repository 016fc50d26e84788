"""Deltas in GPU memory. The GPU compares, digests and scatters, and the host codes the bits."""
