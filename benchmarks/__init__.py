"""Measures orbitlite against its targets. `make bench` runs all of it."""

import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
