"""One path and one layout for each variable."""
