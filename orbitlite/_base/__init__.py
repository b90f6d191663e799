"""Helpers that every layer may import: argument checks, seeds, redaction, files and timing."""
