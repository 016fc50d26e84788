"""What runs the protocol for real: the store where the two sides meet, and each rank's threads."""
