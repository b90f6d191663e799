"""Arrays as input: stored with at most one copy, gathered into batches, and told apart by hash."""
