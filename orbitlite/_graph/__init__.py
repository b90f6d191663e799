"""The traced step, and the passes that rewrite it."""
