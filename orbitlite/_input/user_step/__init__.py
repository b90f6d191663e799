"""Input for a step that reads its iterators itself, as a `StandardTrainer` does."""
