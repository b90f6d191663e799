"""Calls Keras callbacks, and saves the state of callbacks and actions.

`orbitlite.fit`, `callbacks.Resume` and `actions.KerasCallbacks` share this package, so it sits
below `actions/` and the Controller.
"""
