"""What the adapters for vLLM and SGLang share.

A `follower` drives an engine from outside, in this process or through its `server`. It sends `messages` to the engine's
workers, each of which holds a Receiver.
"""
