"""weightsync against itself: `bench sync` with deltas, rate-limited links or replicas, and `bench fixed-cost`."""
