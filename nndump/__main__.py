"""`python -m nndump`."""

from nndump.cli import main

main()
