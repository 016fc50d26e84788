"""Benchmarks. Each runs weightsync and its baselines side by side, on one workload, and checks every result."""
