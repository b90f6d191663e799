"""Gives a step that compares examples one device's numbers, however its batch is split.

Sums add up over replicas and accumulated batches, but an in-batch softmax, Dice or a running
maximum does not. `probe.py` tries the user's own step on a few rows, whole and in parts, and
`check.py` acts on the answer: it leaves a sum alone, runs a loss or metric on the whole batch
(`whole_batch.py`, `gradient_cache.py`), or stops.
"""
