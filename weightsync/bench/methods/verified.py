"""weightsync with `verify=True`: both sides also digest every byte."""

from weightsync.bench.methods import ours

Rollout = ours.Rollout


class Trainer(ours.Trainer):
    verify = True
