"""Read PEFT's models. Tested with peft 0.22.

`wrappers` sees through them. For a sender, `merging` adds each `lora` adapter to a copy of its weight, and `frozen`
tells which tensors travel only once. `adapter` lists an adapter by itself.
"""
