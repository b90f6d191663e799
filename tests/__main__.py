"""Runs the suite. Bazel needs a file to start from."""

import pathlib
import sys

import pytest

sys.exit(pytest.main([str(pathlib.Path(__file__).parent), *sys.argv[1:]]))
