"""`python -m deploy` is `rollbus`."""

from deploy.cli.main import main

main(prog_name="rollbus")
