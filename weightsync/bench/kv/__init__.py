"""`weightsync bench kv`: one request's pages from a prefiller to a decoder, beside gloo and `memcpy`."""
