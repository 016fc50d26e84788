"""`weightsync bench archive`: loads from the disk, from peers and from S3, and what archiving costs a trainer."""
