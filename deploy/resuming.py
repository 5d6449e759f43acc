"""Whether a run directory may be taken up again, and whether there is anything left to do in it."""

import json
from pathlib import Path

from xxhash import xxh3_64_hexdigest

from bus.recording import Recording
from producers.envs.api import Environment
from producers.envs.mixture import Mixture
from schemas.config.loading import dump_config
from schemas.config.run import RunConfig
from schemas.errors import RunError
from schemas.run_dir import RunDir, sync, write_atomically

Identity = dict[str, str]
"""What gives a log its meaning: which task a group's id stands for, and which policy its logprobs are of.

It holds contents and no paths, so inputs may move. It is kept apart from `config.toml`, which users edit.
"""

_TASKS_SAMPLED = 1000


def identify(config: RunConfig, mixture: Mixture, model_fingerprint: str) -> Identity:
    total = sum(env.weight for env in config.env.values())
    return {
        "model.name": f"the weights {model_fingerprint}",
        "seed": str(config.seed),
        "sampling.temperature": str(config.sampling.temperature),
        **{
            f"env.{name}": f"{_describe_tasks(env)} with a share of {config.env[name].weight / total:.4g}"
            for name, env in mixture.envs.items()
        },
    }


def check_identity(run_dir: RunDir, identity: Identity) -> None:
    if not (run_dir.recording.exists() and _file(run_dir).exists()):
        return
    started = json.loads(_file(run_dir).read_bytes())
    for key in started | identity:
        if started.get(key) != identity.get(key):
            raise RunError(
                f"cannot resume {run_dir.path} with another {key}: the run has {started.get(key, 'none')}, "
                f"and this config {identity.get(key, 'none')}. Change it back, or choose another --out"
            )


def check_same_model(run_dir: RunDir, model_fingerprint: str) -> None:
    """All that a replay must share with its recording. It reads no task, and may score at another temperature."""
    if _file(run_dir).exists():
        check_identity(
            run_dir, json.loads(_file(run_dir).read_bytes()) | {"model.name": f"the weights {model_fingerprint}"}
        )


def adopt(run_dir: RunDir, config: RunConfig, identity: Identity) -> None:
    """Make the directory that of a run of `config`. Without an identity, the one that it has stays."""
    _ = run_dir.namespace
    write_atomically(run_dir.config, dump_config(config).encode())
    if identity:
        write_atomically(_file(run_dir), json.dumps(identity, indent=2).encode())
        sync(run_dir.config, _file(run_dir))


def final_weights(config: RunConfig, run_dir: RunDir) -> Path | None:
    """The weights of a run that has reached `max_steps` already."""
    ledger = Recording(run_dir).ledger()
    if ledger.finished_step < config.max_steps or ledger.wanted is None or ledger.wanted.path is None:
        return None
    weights = run_dir.inside(ledger.wanted.path)
    return weights if weights.is_dir() else None


def _describe_tasks(env: Environment) -> str:
    count = len(env.tasks)
    prompts = [env.tasks[index].prompt for index in range(0, count, count // _TASKS_SAMPLED + 1)]
    return f"{count} tasks ({xxh3_64_hexdigest(json.dumps(prompts, sort_keys=True, default=str).encode())})"


def _file(run_dir: RunDir) -> Path:
    return run_dir.path / "identity.json"
