"""The experiments that come with the binary.

Each imports Keras only in `build`, so that a wrong config is refused before TensorFlow loads.
"""
