"""What a run tells people and tools: log lines, a progress bar, `metrics.jsonl`."""
