"""Inspects and rebuilds the user's `tf.data` pipelines, so that they can be resumed exactly."""
