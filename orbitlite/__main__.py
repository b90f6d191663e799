"""`python -m orbitlite` is the `orbitlite` command."""

from orbitlite.cli import main

if __name__ == "__main__":
    main()
