"""`python -m netjoin`."""

from netjoin.cli import main

if __name__ == "__main__":
    main()
