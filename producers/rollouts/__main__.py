from bus.ledger import Ledger
from bus.service import name_option, serve
from producers.rollouts.worker import work
from schemas.config.run import RunConfig
from schemas.runtime.entrypoint import service_command
from schemas.runtime.run_dir import RunDir


@service_command
@name_option
def main(config: RunConfig, run_dir: RunDir, name: str | None) -> None:
    """Generate groups of rollouts through the router, score them and publish them. Any number may run."""
    serve(work, Ledger(holds_steps=False), config, run_dir, role="rollouts", name=name)


if __name__ == "__main__":
    main()
