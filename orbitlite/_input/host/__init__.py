"""Seeds the random number generators that the Python code of an input draws from."""
