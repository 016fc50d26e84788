"""`weightsync bench sync`: two trainer ranks update one replica of two ranks, by every method."""
