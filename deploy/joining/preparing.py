"""The config and the directory of engines that are to join a run."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import count

from deploy.joining.live_run import LiveRun
from deploy.planning.topology import Placement
from deploy.startup.parallel_sizes import check_parallel_sizes
from deploy.supervision.os_errors import explaining_os_errors
from producers.vllm.arguments import users_arguments
from schemas.config.loading import dump_config, parse_config
from schemas.config.run import RunConfig
from schemas.engine_joining import settings_that_differ, shared_settings
from schemas.errors import ConfigError
from schemas.model.hf_config import read_settings
from schemas.model.lora_serving import serves_adapter
from schemas.runtime.files import write_atomically
from schemas.runtime.mode import RunMode
from schemas.runtime.run_dir import RunDir

SERVING = RunMode("serve", last_step=0)
_OWN_KEYS = (
    "inference.deployment",
    "inference.parallel",
    "inference.backend_port",
    "inference.vllm",
    "inference.routed_experts_replay_max_blocks",
    "inference.stall_timeout_s",
    "supervisor",
    "slurm",
)
"""The keys and sections in which engines that join may differ from the run's own."""


def joining_config(run: LiveRun, overrides: Sequence[str], *, whole_deployment: bool) -> RunConfig:
    """Return the run's config with `overrides`, for the engines that join it. Raises `ConfigError`.

    Unless `overrides` say otherwise, it deploys one unit, or with `whole_deployment` as many engines as the run has.
    """
    for override in overrides:
        key = override.partition("=")[0].strip()
        if not any(f"{key}.".startswith(f"{own}.") for own in _OWN_KEYS):
            raise ConfigError(
                f"--set {key:.200}: engines that join serve the run's model with the run's settings. "
                f"They may differ only in {', '.join(_OWN_KEYS)}"
            )
    # The run's ports may be taken on this machine, and its transfers include only its own engines.
    defaults = ["inference.server={port=0}", "inference.backend_port=0", "inference.weight_transfer=filesystem"]
    if not whole_deployment:
        defaults.append(f"inference.deployment={{engines_per_node={run.config.inference.parallel.data}}}")
    if run.config.trainer.lora:
        defaults.append(f"trainer.lora.serve={'adapter' if serves_adapter(run.config) else 'merged'}")
    config = parse_config(dump_config(run.config), run.run_dir.config, [*defaults, *overrides])
    if config.inference.disaggregated:
        raise ConfigError("prefill and decode engines cannot join a run whose engines do both")
    users_arguments(config.inference.vllm, "both")
    if differences := settings_that_differ(shared_settings(config), run.config):
        raise ConfigError(f"these engines cannot join the run: {differences}")
    check_parallel_sizes(config, SERVING, read_settings(config.model.directory))
    return config


def create_directory(run_dir: RunDir, config: RunConfig) -> RunDir:
    """Make the directory for the config and the logs of engines that join. Its number is in no other engine's name."""
    own = RunDir(run_dir.joined / str(take_number(run_dir)))
    with explaining_os_errors():
        own.create()
        own.live.mkdir()
        own.logs.mkdir()
        write_atomically(own.config, dump_config(config).encode())
    return own


def take_number(run_dir: RunDir) -> int:
    """Take the lowest free number, by making its directory."""
    with explaining_os_errors():
        run_dir.joined.mkdir(exist_ok=True)
        for number in count(1):
            with suppress(FileExistsError):
                (run_dir.joined / str(number)).mkdir()
                break
    return number


def joined_run_dir(own: RunDir) -> RunDir:
    """The run for which `create_directory` made `own`."""
    return RunDir(own.path.parents[1])


def joined_name(number: int | str, rank: int) -> str:
    return f"joined-{number}-{rank}"


def as_joining(placement: Placement, run_dir: RunDir, number: int | str) -> Placement:
    """Turn the placement of a deployment that only serves into that of engines which join the run in `run_dir`."""
    engines = tuple(replace(engine, joins_as=joined_name(number, engine.rank)) for engine in placement.engines)
    return replace(placement, engines=engines, router=None, joins=run_dir.path)
