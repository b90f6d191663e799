"""Moved to `_variables/layouts.py`."""

import tensorflow as tf

from orbitlite._base.regions import Region, RegionReader
from orbitlite._variables.layouts import layout_of


def held_here(variable: tf.Variable) -> list[Region]:
    return layout_of(variable).regions()


def fill(variable: tf.Variable, read: RegionReader) -> None:
    layout_of(variable).fill(read)
