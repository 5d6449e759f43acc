"""A run's identity: the settings and tasks that give its recording and its checkpoints their meaning.

It holds contents and no paths, so inputs may move. It is kept apart from `config.toml`, which users edit.
"""

import json
from contextlib import suppress
from dataclasses import dataclass, field

import msgspec
import numpy as np
from xxhash import xxh3_64_hexdigest

from deploy.startup.task_digests import Digests, digest_tasks, summary
from producers.envs.api import Environment, Task
from producers.envs.mixture import Mixture
from producers.envs.tasks import stored_prompt
from schemas.config.rollouts import EnvConfig, SamplingConfig
from schemas.config.run import RunConfig
from schemas.config.trainer import LoraConfig
from schemas.errors import RunError
from schemas.runtime.files import write_durably
from schemas.runtime.run_dir import RunDir

Settings = dict[str, str]
"""By key, a description of what the run has. This is the content of `identity.json`."""

_TASKS_SAMPLED = 1000


@dataclass(frozen=True)
class Identity:
    settings: Settings
    digests: dict[str, Digests] = field(default_factory=dict)
    """For each setting that is the checksum of many tasks, such as `env.NAME.answers`, the checksum of each task."""


def identify(config: RunConfig, mixture: Mixture, model_fingerprint: str, teacher: Settings) -> Identity:
    settings = {
        "model.name": describe_model(model_fingerprint),
        "seed": str(config.seed),
        "inference.return_routed_experts": str(config.with_routes).lower(),
        "sampling.temperature": str(config.sampling.temperature),
        **_truncation(config.sampling),
        **trained_shape(config.trainer.lora, config.trainer.train_only),
        **teacher,
    }
    digests: dict[str, Digests] = {}
    for name, env in config.env.items():
        settings[f"env.{name}"] = _describe_tasks(mixture, name, env)
        settings[f"env.{name}.holdout"] = str(env.holdout)
        digests |= _digests(f"env.{name}", mixture.envs[name], env)
    for name, env in config.eval.env.items():
        digests |= _digests(f"eval.env.{name}", mixture.held_out[name].env, env)
    return Identity(settings | {key: summary(each) for key, each in digests.items()}, digests)


def describe_model(fingerprint: str) -> str:
    return f"the weights {fingerprint}"


def trained_shape(lora: LoraConfig | None, train_only: tuple[str, ...]) -> Settings:
    """The settings that decide which tensors a checkpoint holds, and what they mean."""
    shape = {"trainer.lora": "on" if lora else "off", "trainer.train_only": json.dumps(sorted(set(train_only)))}
    if lora:
        shape["trainer.lora.rank"], shape["trainer.lora.alpha"] = str(lora.rank), str(lora.alpha)
        shape["trainer.lora.targets"] = json.dumps(sorted(set(lora.targets)))
    return shape


def stored_settings(run_dir: RunDir) -> Settings:
    """Read `identity.json`. Without it, or before the run has begun, there may be nothing. Raises `RunError`."""
    try:
        settings = msgspec.json.decode(run_dir.identity.read_bytes(), type=Settings)
        if "model.name" not in settings:
            raise ValueError("it names no model")
    except FileNotFoundError:
        return {}
    except ValueError as error:
        if not run_dir.recording.exists():
            return {}
        raise RunError(
            f"{run_dir.identity} is damaged ({error}), so a resume cannot be checked against the run. Restore it from "
            "a copy. Or, if you are sure that the model, the seed, the temperature and the tasks are the run's, delete it"
        ) from None
    # Before format 4 an environment's share could not change, and so was part of its description.
    return {key: value.partition(" with a share of ")[0] for key, value in settings.items()}


def read_identity(run_dir: RunDir) -> Identity:
    """Read the stored identity. The tasks' digests only explain a change, so any that are damaged are left out."""
    settings, digests = stored_settings(run_dir), {}
    with suppress(FileNotFoundError, ValueError):
        for key, data in msgspec.msgpack.decode(run_dir.task_digests.read_bytes(), type=dict[str, bytes]).items():
            if summary(each := np.frombuffer(data, dtype="<u8")) == settings.get(key):
                digests[key] = each
    return Identity(settings, digests)


def write_identity(run_dir: RunDir, identity: Identity) -> None:
    digests = {key: each.tobytes() for key, each in identity.digests.items()}
    write_durably(run_dir.task_digests, msgspec.msgpack.encode(digests))
    write_durably(run_dir.identity, json.dumps(identity.settings, indent=2).encode())


def _digests(key: str, env: Environment, settings: EnvConfig) -> dict[str, Digests]:
    tasks = env.tasks
    if settings.type == "verifiers":  # Such a prompt is all of the task's data, but for ids that may be random.
        tasks = [Task(task.prompt) for task in tasks]
    return {f"{key}.{part}": digests for part, digests in digest_tasks(tasks).items()}


def _truncation(sampling: SamplingConfig) -> Settings:
    """The settings that truncate sampling. Those that are off are left out, as in runs from before they existed."""
    settings = {}
    if sampling.top_p < 1:
        settings["sampling.top_p"] = str(sampling.top_p)
    if sampling.truncates:
        settings["sampling.top_k"] = str(sampling.effective_top_k)
    return settings


def _describe_tasks(mixture: Mixture, name: str, settings: EnvConfig) -> str:
    """Count the tasks that train, and checksum a sample of their prompts. Early releases stored only this."""
    indices = mixture.indices[name]
    count = len(indices)
    tasks = [mixture.envs[name].tasks[index] for index in indices[:: count // _TASKS_SAMPLED + 1]]
    prompts = [stored_prompt(task, settings) if settings.type == "prompts" else task.prompt for task in tasks]
    return f"{count} tasks ({xxh3_64_hexdigest(json.dumps(prompts, sort_keys=True, default=str).encode())})"
