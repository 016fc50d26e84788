"""The trainers' side of block FP8.

Each rank quantises its own shards into a copy, which its routes then read (`copies`). Ranks that share a block first
tell each other its largest magnitude (`maxima`).
"""
