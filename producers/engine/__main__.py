"""`python -m producers.engine`: a transformers model behind vLLM's HTTP API."""

import socket
from pathlib import Path

from producers.engine.options import engine_options, resolve_options
from producers.engine.unlisted import warn_if_unlisted
from schemas.config.deployment import EngineRole
from schemas.config.run import RunConfig
from schemas.engine_joining import started_with
from schemas.errors import ConfigError
from schemas.model.teacher import teacher_as_served
from schemas.runtime.entrypoint import service_command
from schemas.runtime.gc_tuning import importing_without_gc
from schemas.runtime.run_dir import RunDir


@service_command
@engine_options(lowest_port=0)
def main(
    config: RunConfig,
    run_dir: RunDir,
    rank: int,
    host: str | None,
    port: int | None,
    role: EngineRole | None,
    gated: bool,
    teacher: bool,
    joins: Path | None,
) -> None:
    """Serve the model behind vLLM's HTTP API."""
    if teacher:
        config, gated = teacher_as_served(config), False
    options = resolve_options(config.inference, rank, host=host, port=port, role=role)
    with _bind(options.host, options.port) as listener:
        if gated and not joins:
            warn_if_unlisted(config.inference, run_dir, options.host, listener.getsockname()[1])
        # Importing torch takes seconds, which a mistake in the config or a busy port should not cost.
        with importing_without_gc():
            from producers.engine.server import load_frontend, serve

        run_dir.create()
        served_run = RunDir(joins) if joins else run_dir
        credential = served_run.credential
        frontend = load_frontend(
            config.model,
            config.inference,
            credential,
            options.role,
            seed=config.seed,
            with_sampling_mask=config.sampling.truncates,
        )
        # A model with no stored weights gets its step 0 from the trainer, whose random init may differ from this one.
        serve(
            frontend,
            listener,
            credential=credential,
            gated=gated,
            has_step_zero=not config.model.random_init,
            load_timeout_s=config.inference.admin_timeout_s,
            started_with=started_with(config, served_run, rank, options.role, gated=gated),
        )


def _bind(host: str, port: int) -> socket.socket:
    """Bind a socket without listening, so that connections are refused until the model has loaded."""
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((host, port))
    except (OSError, OverflowError) as error:
        raise ConfigError(f"the engine cannot listen on {host}:{port}: {error}") from None
    return listener


if __name__ == "__main__":
    main()
