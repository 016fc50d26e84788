"""Hugging Face's models and checkpoints.

`conversion` gives a live model's tensors their checkpoint's names and shapes. What a checkpoint holds is known from the
headers of its `files`, or from its model on the `meta` device. `pretrained` opens one, with its values.
"""
