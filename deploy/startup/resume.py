"""Checking that a run directory can be resumed with a config, and that it has steps left to train."""

import asyncio
import json
from contextlib import suppress

from xxhash import xxh3_64_hexdigest

from bus.connection import connect
from bus.recording.config_history import keep_outgoing_config
from bus.recording.reader import Recording
from bus.streams import delete_streams
from producers.envs.mixture import Mixture
from producers.envs.tasks import stored_prompt
from schemas.config.bus import BusConfig
from schemas.config.loading import dump_config
from schemas.config.rollouts import EnvConfig, SamplingConfig
from schemas.config.run import RunConfig
from schemas.errors import BusError, RunError
from schemas.runtime.files import sync, write_atomically
from schemas.runtime.run_dir import RunDir

Identity = dict[str, str]
"""The settings that a resumed run must keep: they decide each group's task, and the policy behind its logprobs.

It holds contents and no paths, so inputs may move. It is kept apart from `config.toml`, which users edit.
"""

_TASKS_SAMPLED = 1000


def identify(config: RunConfig, mixture: Mixture, model_fingerprint: str) -> Identity:
    total = sum(env.weight for env in config.env.values())
    return {
        "model.name": f"the weights {model_fingerprint}",
        "seed": str(config.seed),
        "inference.return_routed_experts": str(config.with_routes).lower(),
        "sampling.temperature": str(config.sampling.temperature),
        **_truncation(config.sampling),
        **{
            f"env.{name}": f"{_describe_tasks(mixture, name, settings)} with a share of {settings.weight / total:.4g}"
            for name, settings in config.env.items()
        },
    }


def check_identity(run_dir: RunDir, identity: Identity) -> None:
    if not (run_dir.recording.exists() and run_dir.identity.exists()):
        return
    started = json.loads(run_dir.identity.read_bytes())
    for key in started | identity:
        if started.get(key) != identity.get(key):
            raise RunError(
                f"cannot resume {run_dir.path} with another {key}: the run has {started.get(key, 'none')}, "
                f"and this config {identity.get(key, 'none')}. Change it back, or choose another --out"
            )


def check_same_model(run_dir: RunDir, model_fingerprint: str) -> None:
    """Check that a replay has the recorded model. Its tasks and its temperature need not match."""
    if run_dir.identity.exists():
        check_identity(
            run_dir, json.loads(run_dir.identity.read_bytes()) | {"model.name": f"the weights {model_fingerprint}"}
        )


def adopt(run_dir: RunDir, config: RunConfig, identity: Identity) -> None:
    """Create the directory if needed, and write `config` and `identity` to it. An empty identity keeps the stored one."""
    run_dir.create()
    if run_dir.recording.exists() and run_dir.config.exists():
        keep_outgoing_config(run_dir, config, Recording(run_dir))
    write_atomically(run_dir.config, dump_config(config).encode())
    if identity:
        write_atomically(run_dir.identity, json.dumps(identity, indent=2).encode())
        sync(run_dir.config, run_dir.identity)


def release_bus(bus: BusConfig, run_dir: RunDir) -> None:
    """Delete the run's streams, if they are on the user's own server.

    After a run, this frees their storage. Before a run, it forces a refill, which checks that no payload was lost.
    """

    async def delete() -> None:
        async with connect(bus) as connection:
            await delete_streams(connection, run_dir.namespace)

    if bus.url:
        with suppress(BusError):
            asyncio.run(delete())


def _truncation(sampling: SamplingConfig) -> Identity:
    """The settings that truncate sampling. Those that are off are left out, as in runs from before they existed."""
    identity = {}
    if sampling.top_p < 1:
        identity["sampling.top_p"] = str(sampling.top_p)
    if sampling.truncates:
        identity["sampling.top_k"] = str(sampling.effective_top_k)
    return identity


def _describe_tasks(mixture: Mixture, name: str, settings: EnvConfig) -> str:
    indices = mixture.indices[name]
    count = len(indices)
    tasks = [mixture.envs[name].tasks[index] for index in indices[:: count // _TASKS_SAMPLED + 1]]
    prompts = [stored_prompt(task, settings) if settings.type == "prompts" else task.prompt for task in tasks]
    return f"{count} tasks ({xxh3_64_hexdigest(json.dumps(prompts, sort_keys=True, default=str).encode())})"
