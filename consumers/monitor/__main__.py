from typing import Any

from bus.ledger import Ledger
from bus.service import name_option, serve
from consumers.monitor.service import feeding_sinks, monitor
from consumers.monitor.sinks import configured_sinks
from schemas.config.run import RunConfig
from schemas.runtime.entrypoint import service_command
from schemas.runtime.run_dir import RunDir


@service_command
@name_option
def main(config: RunConfig, run_dir: RunDir, name: str | None) -> None:
    """Follow the log, keep the summary that `rollbus status` shows, and feed TensorBoard, Prometheus and W&B."""
    run_dir.create()
    with run_dir.exclusive("monitor"):
        sinks = configured_sinks(config.monitor, run_dir, _without_secrets(config))
        with feeding_sinks(sinks, run_dir, config.supervisor.stop_timeout_s) as observer:
            serve(monitor, Ledger(holds_steps=False), config, run_dir, role="monitor", name=name, observer=observer)


def _without_secrets(config: RunConfig) -> dict[str, Any]:
    """The config as JSON values, without the variables, arguments and server URLs that may hold secrets."""
    return config.model_dump(
        mode="json",
        exclude={"bus": True, "slurm": True, "inference": {"vllm"}, "env": {"__all__": {"args"}}, "eval": {"env"}},
    )


if __name__ == "__main__":
    main()
