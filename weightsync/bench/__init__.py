"""Benchmarks. Each runs weightsync and its baselines side by side, on one workload, and checks every result.

A benchmark's `run.py` plays the rounds and gives a `report.Report`, which the command line prints. Its `rank.py` is
what runs in each process of a `crew.Crew`. `timing` has the clock and the statistics, `workload` the weights, and
`hosts` the rate-limited links.
"""
