"""`weightsync bench sync` with deltas, rate-limited links, several replicas or many ranks."""
