"""Finding what would stop a run, before anything is started or written. Ports are checked as they are claimed."""

import asyncio

from bus.connection import check_server
from consumers.monitor.sinks import require_sink_packages
from consumers.packer.advantages import load_advantage
from deploy.console.display import say
from deploy.planning.nats_server import find_nats_server
from deploy.planning.place import starts_engines
from deploy.planning.programs import find_program
from deploy.startup.identity import Identity, identify
from deploy.startup.kernels import check_kernels
from deploy.startup.model_files import check_model, check_model_suits_run
from deploy.startup.packages import require_packages
from deploy.startup.parallel_sizes import check_parallel_sizes
from deploy.startup.resume import check_identity, check_same_model
from deploy.startup.snapshots import with_snapshots
from deploy.startup.teacher import check_teacher
from deploy.startup.tool_use import check_tool_use
from producers.envs.mixture import Mixture, answers_warnings, load_mixture
from producers.vllm.arguments import users_arguments
from router.endpoints import admin_credential
from schemas.config.bus import BusConfig
from schemas.config.inference import InferenceConfig
from schemas.config.limits import check_limits
from schemas.config.rollouts import check_temperatures
from schemas.config.routers import LlmdConfig
from schemas.config.run import RunConfig
from schemas.config.trainer import LOSSES, TrainerConfig
from schemas.errors import ConfigError, RunError
from schemas.model.hf_config import read_settings
from schemas.model.teacher import check_teacher_is_used
from schemas.runtime.mode import RunMode
from schemas.runtime.run_dir import RunDir
from schemas.runtime.user_code import load_callable


def check_inputs(config: RunConfig, run_dir: RunDir, mode: RunMode) -> Mixture | None:
    """Check what needs no model, server or program. Return the run's environments, if it runs any."""
    check_limits(config)
    run_dir.refuse_if_foreign(run_dir.config)
    if not mode.trains and run_dir.recording.exists():
        command = "eval" if mode.only_evaluates else "inference"
        raise RunError(f"{run_dir.path} holds a training run; give {command} another --out")
    if run_dir.evaluations.exists() and not run_dir.recording.exists():
        raise RunError(f"{run_dir.path} holds the results of an evaluation; choose another --out")
    if mode.name == "serve" and config.inference.external:
        raise ConfigError("inference.external names engines that run already, so there is nothing to serve")
    for role in {slot.role for slot in config.inference.deployment.slots}:
        users_arguments(config.inference.vllm, role)
    if mode.trains:
        _check_trainers_code(config.trainer)
        check_kernels(config.trainer, may_import_torch=True)
        check_teacher_is_used(config, scores=mode.generates)
        require_sink_packages(config.monitor)
    if not (mode.generates or mode.only_evaluates):
        return None
    check_temperatures(config.sampling, config.eval)
    if mode.trains:
        load_advantage(config.packer.advantage)
        if config.inference.external and config.inference.external.credential_file:
            admin_credential(config.inference, run_dir)
    mixture = load_mixture(config.env, config.eval.env, config.rollouts, config.seed, trains=mode.trains)
    for line in answers_warnings(mixture):
        say(line)
    return mixture


def check_contents(
    config: RunConfig, run_dir: RunDir, mode: RunMode, mixture: Mixture | None, *, reaches_servers: bool = True
) -> Identity | None:
    """Check the model and the teacher, and that a run in the directory has the same, and the same tasks.

    `config` comes from `with_snapshots`. A cluster's login node may not be one that `reaches_servers`.
    """
    fingerprint = check_model(config.model, config.inference.max_model_len)
    check_model_suits_run(config.model, config.inference, mode)
    check_parallel_sizes(config, mode, read_settings(config.model.directory))
    if not mode.needs_engines:
        check_same_model(run_dir, fingerprint)
    if mixture is None:
        return None
    check_tool_use(config, mixture)
    if mode.only_evaluates:
        return None
    teacher = check_teacher(config, run_dir, reaches_servers=reaches_servers) if mode.generates else {}
    identity = identify(config, mixture, fingerprint, teacher)
    check_identity(run_dir, identity)
    return identity


def preflight(config: RunConfig, run_dir: RunDir, mode: RunMode) -> tuple[RunConfig, Identity | None]:
    """Make every check, on a machine of the run. Raises a `RollbusError`.

    Returns the config with its models' snapshots, and the run's identity.
    """
    mixture = check_inputs(config, run_dir, mode)
    check_programs(config.inference, config.bus, mode)
    require_packages(config, mode)
    if mode.trains and config.bus.url:
        asyncio.run(check_server(config.bus))
    config = with_snapshots(config, run_dir, mode)
    return config, check_contents(config, run_dir, mode, mixture)


def _check_trainers_code(trainer: TrainerConfig) -> None:
    if trainer.loss.type not in LOSSES:
        # The built-in losses need torch. Only their names matter here, for the error message.
        names = dict.fromkeys(LOSSES, _not_loaded)
        load_callable(trainer.loss.type, key="trainer.loss.type", builtins=names)
    if trainer.loop:
        load_callable(trainer.loop, key="trainer.loop", builtins={})


def _not_loaded() -> None:
    raise AssertionError("the launcher calls no loss")


def check_programs(inference: InferenceConfig, bus: BusConfig, mode: RunMode) -> None:
    if mode.trains and not bus.url:
        find_nats_server()
    if not starts_engines(inference, mode):
        return
    if isinstance(router := inference.router, LlmdConfig):
        programs = {"envoy": router.envoy, "epp": router.epp}
        if inference.disaggregated:
            programs["sidecar"] = router.sidecar
        for key, program in programs.items():
            if not find_program(program):
                raise ConfigError(f"inference.router.{key}: there is no program {program}")
