"""Deltas in GPU memory. The GPU does all the work on values and changes, and the host joins and finds blocks."""
