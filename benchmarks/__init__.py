"""Measures orbitlite against its targets. `make bench` runs all of it."""
