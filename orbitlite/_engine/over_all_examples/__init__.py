"""Metrics that need all examples at once: their rows leave each step, and wait on the host."""
