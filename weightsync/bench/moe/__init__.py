"""`weightsync bench moe`: dispatch and combine, beside the same work on `all_to_all_single`."""
