"""Turns gradients into new weights, with no Trainer. Start at `updater.py`."""
