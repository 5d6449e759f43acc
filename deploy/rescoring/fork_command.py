"""The `rollbus fork` command that goes on from a step with the scores that were asked for."""

import json
import shlex
from collections.abc import Collection, Iterator
from itertools import count
from typing import Any

from bus.recording.config_history import ConfigHistory
from bus.recording.reader import Recording
from deploy.rescoring.request import KEYS_OF_EVERY_ENV, SCORE_KEYS, TASK_KEYS, Request
from schemas.config.rollouts import EnvConfig
from schemas.config.run import RunConfig

_TOML_WORDS = "true", "false", "inf", "nan"


def fork_command(recording: Recording, request: Request, step: int, with_other_tasks: Collection[str]) -> str:
    """Return a shell's command line, with absolute paths and a directory that does not exist yet.

    A fork has the config of its step. So the command also sets each setting of the scores that the run changed later.
    The environments `with_other_tasks` keep the tasks of that step.
    """
    directory = request.run_dir.path.resolve()
    name = f"{directory.name}-from-{step}"
    names = (name if number == 1 else f"{name}-{number}" for number in count(1))
    out = next(path for path in map(directory.with_name, names) if not path.exists())
    # How many processes scored here says nothing of how many a worker needs.
    given = [each for each in request.overrides if _key(each) != "rollouts.reward_processes"]
    configs = ConfigHistory(recording)
    # Where a run or a fork begins, the config is that of the step after.
    inherited = [configs.load(configs.recorded(each)) for each in (step, step + 1) if each]
    later = dict.fromkeys(_later_settings(request, inherited, given, with_other_tasks))
    overrides = [*(each for each in later if _key(each) not in map(_key, given)), *given]
    options = [word for override in overrides for word in ("--set", override)]
    return shlex.join(["rollbus", "fork", str(directory), "--step", str(step), "--out", str(out), *options])


def _later_settings(
    request: Request, inherited: list[RunConfig], given: list[str], with_other_tasks: Collection[str]
) -> Iterator[str]:
    for section, key in (each.split(".") for each in sorted(KEYS_OF_EVERY_ENV)):
        value = getattr(getattr(request.config, section), key)
        if any(getattr(getattr(then, section), key) != value for then in inherited):
            yield f"{section}.{key}={_as_option(value)}"
    for name in request.envs:
        now, earlier = request.config.env[name], [then.env[name] for then in inherited if name in then.env]
        if name in inherited[0].env:
            yield from _env_settings(
                name, earlier, now, SCORE_KEYS if name in with_other_tasks else SCORE_KEYS | TASK_KEYS
            )
        elif earlier or any(_key(each).split(".")[:2] == ["env", name] for each in given):
            yield _whole_section(name, now)


def _env_settings(name: str, earlier: list[EnvConfig], now: EnvConfig, keys: Collection[str]) -> Iterator[str]:
    changed = [key for key in sorted(keys) if any(getattr(then, key) != getattr(now, key) for then in earlier)]
    values = now.model_dump(mode="json")
    if any(values[key] is None for key in changed):  # `--set` can remove a key only with its section.
        yield _whole_section(name, earlier[0].model_copy(update={key: getattr(now, key) for key in changed}))
    else:
        yield from (f"env.{name}.{key}={_as_option(values[key])}" for key in changed)


def _whole_section(name: str, settings: EnvConfig) -> str:
    return f"env.{name}={_as_toml(settings.model_dump(mode='json', exclude_defaults=True))}"


def _key(override: str) -> str:
    return override.partition("=")[0].strip()


def _as_option(value: Any) -> str:
    """Text needs no quotes in `--set`, unless it could be read as another value."""
    is_plain = isinstance(value, str) and (value[:1] == "/" or (value.isidentifier() and value not in _TOML_WORDS))
    return str(value) if is_plain else _as_toml(value)


def _as_toml(value: Any) -> str:
    """Write a value on one line."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_as_toml(key)} = {_as_toml(each)}" for key, each in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_as_toml, value)) + "]"
    return repr(value) if isinstance(value, float) else json.dumps(value, ensure_ascii=False)
