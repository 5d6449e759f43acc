"""`python -m deploy` is `rollbus`."""

from deploy.cli import main

main(prog_name="rollbus")
