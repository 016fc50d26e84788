"""A deterministic simulator: the real protocol, with a simulated clock, network, store, memory and callers.

python -m tests.simulator --seeds 100000 --jobs 8    # search
python -m tests.simulator --seed 42                  # replay one run, with its trace
"""
