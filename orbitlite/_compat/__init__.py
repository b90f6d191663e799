"""Accessors and patches for the private names of TensorFlow and Keras.

A package that alone needs some private names may keep them in its own `_private.py`.

This package also knows how tf_keras and Keras 3 differ. The flavour is read from the objects that a
function is given, never from the environment, and neither Keras is imported before it is needed.
"""
