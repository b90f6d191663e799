"""`orbitlite.fit` and `orbitlite.evaluate`: Keras's arguments and epochs, on the Controller."""
