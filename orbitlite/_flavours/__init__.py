"""How tf_keras and Keras 3 differ. No other package knows.

The flavour is read from the objects that a function is given, never from the environment, and
neither Keras is imported unless the user's objects come from it.
"""
