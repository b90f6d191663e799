"""Warm start and export: the weights of one model, read from or written to files of any kind."""
