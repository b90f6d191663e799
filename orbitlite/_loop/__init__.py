"""The Controller's helpers: checkpointing, loop state, timing, reporting, calls of user code."""
