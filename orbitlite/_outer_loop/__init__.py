"""The Controller's helpers: its checks, its own state, and its ways to keep a run."""
