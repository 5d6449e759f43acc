"""`python -m consumers.trainer`."""

import click

from consumers.trainer.session import TrainerSession
from schemas.config.options import service_command
from schemas.config.run import RunConfig
from schemas.errors import ConfigError
from schemas.run_dir import RunDir


@service_command
@click.option("--name", default="trainer", show_default=True, help="What this process is called in the run.")
def main(config: RunConfig, run_dir: RunDir, name: str) -> None:
    """Train on each step's micro-batches, and publish the new weights."""
    if config.trainer.ranks > 1:
        raise ConfigError(f"trainer.ranks = {config.trainer.ranks}: the trainer runs as one process; set it to 1")
    with TrainerSession(config, run_dir, name=name) as session:
        # Importing torch takes seconds, which heartbeats and news of a missing server should not wait for.
        from consumers.trainer.loop import train

        train(config, session)


if __name__ == "__main__":
    main()
