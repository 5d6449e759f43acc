from bus.service import name_option, serve
from consumers.monitor.service import monitor
from schemas.config.options import service_command
from schemas.config.run import RunConfig
from schemas.run_dir import RunDir


@service_command
@name_option
def main(config: RunConfig, run_dir: RunDir, name: str | None) -> None:
    """Follow the log, and keep the summary that `rollbus status` and the live display show."""
    serve(monitor, config, run_dir, role="monitor", name=name)


if __name__ == "__main__":
    main()
