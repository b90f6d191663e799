"""All that knows the epochs and callbacks of Keras: `orbitlite.fit` and its parts."""
