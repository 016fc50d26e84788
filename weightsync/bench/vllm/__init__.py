"""`weightsync bench vllm`: how long an update pauses vLLM, beside its own reload from disk.

`run` starts the `engine` process in a network namespace. That starts each trainer `rank`, and gives back a `report`.
"""
