"""Cython and C: transports, counters, the progress thread and the CPU kernels."""
