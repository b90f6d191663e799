"""Input sources that know their position, and the feed that cuts their batches into shards."""
