"""`python -m jgemma`."""

from jgemma.cli import main

main()
