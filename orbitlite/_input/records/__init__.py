"""Reads `orbitlite.data.RecordFiles`: files > pieces > lanes > windows > parsed batches."""
