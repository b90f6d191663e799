"""The experiments that come with the binary.

Each imports Keras only when it builds, so that a wrong config is refused at once.
"""
