"""What `rollbus rescore` is asked: the config to score with, and the environments that it concerns."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from schemas.config.loading import load_config
from schemas.config.rollouts import SHAPING_KEYS
from schemas.config.run import RunConfig
from schemas.errors import ConfigError
from schemas.runtime.run_dir import RunDir

SCORE_KEYS = SHAPING_KEYS | {"type", "reward", "args", "score_groups"}
"""The keys of an environment that decide its scores."""
TASK_KEYS = {"name", "tasks", "dataset", "subset", "split", "prompt_column", "answer_column", "system_prompt"}
"""Those that decide its tasks. They may bring other answers, as long as the prompts are the recorded ones."""
KEYS_OF_EVERY_ENV = {"packer.advantage", "packer.drop_no_signal", "sampling.reply_format"}
_POOL_KEYS = {"rollouts.reward_timeout_s", "rollouts.reward_processes", "rollouts.reward_leak_mb"}
_CODE_KEYS = {"reward", "type", "advantage", "reply_format"}
_PATH_KEYS = {"tasks", "dataset"}


@dataclass(frozen=True)
class Request:
    run_dir: RunDir
    stored: RunConfig
    """The run's `config.toml`."""
    config: RunConfig
    """The same, with the overrides."""
    overrides: list[str]
    """With absolute paths, so that they mean the same in any directory."""
    envs: list[str]
    """The environments to score."""
    named: set[str]
    """Those of them that the user has named, which must not be left out."""

    @property
    def changes_packer(self) -> bool:
        return self.config.packer != self.stored.packer


def read_request(run_dir: RunDir, overrides: Sequence[str], envs: Sequence[str]) -> Request:
    """Check the options `--set` and `--env`. Raises `ConfigError`."""
    stored = load_config(run_dir.config)
    overrides = [_with_absolute_path(override) for override in overrides]
    keys = [override.partition("=")[0].strip() for override in overrides]
    with_keys = {key.split(".")[1] for key in keys if key.startswith("env.")}
    if unknown := (with_keys | set(envs)) - stored.env.keys():
        raise ConfigError(f"the run has no environment {min(unknown)!r}; it has {', '.join(stored.env) or 'none'}")
    config = load_config(run_dir.config, overrides)
    changed = list(_differing_keys(stored.model_dump(), config.model_dump()))
    if refused := [key for key in changed if not _bears_only_on_scores(key)]:
        raise ConfigError(
            f"{refused[0]} is no setting of the scores of recorded rollouts, which is all that rescore can change. "
            "To go on from a step with it, give it to `rollbus fork`"
        )
    if envs and (excluded := with_keys - set(envs)):
        raise ConfigError(f"--set changes env.{min(excluded)}, which --env leaves out")
    named = set(envs) or with_keys
    wants_all = not named or (not envs and not KEYS_OF_EVERY_ENV.isdisjoint(keys + changed))
    return Request(
        run_dir, stored, config, overrides, [name for name in config.env if wants_all or name in named], named
    )


def _with_absolute_path(override: str) -> str:
    """Make a path that exists here absolute. A config's loader would look in the run directory first."""
    key, _, value = override.partition("=")
    if len(value) > 1 and value[0] == value[-1] and value[0] in "'\"":
        value = value[1:-1]
    last = "" if ".args." in key else key.strip().rpartition(".")[2]
    source, colon, attribute = value.rpartition(":") if last in _CODE_KEYS else (value, "", "")
    is_path = source.endswith(".py") if last in _CODE_KEYS else last in _PATH_KEYS and bool(source)
    try:
        if is_path and (path := Path(source).expanduser()).exists():
            return f"{key}={path.resolve()}{colon}{attribute}"
    except (OSError, RuntimeError, ValueError):
        pass  # Loading the config says what is wrong with it.
    return override


def _differing_keys(before: dict[str, Any], after: dict[str, Any], prefix: str = "") -> Iterator[str]:
    for name in before | after:
        was, now = before.get(name), after.get(name)
        if isinstance(was, dict) and isinstance(now, dict):
            yield from _differing_keys(was, now, f"{prefix}{name}.")
        elif was != now:
            yield prefix + name


def _bears_only_on_scores(key: str) -> bool:
    parts = key.split(".")
    if parts[0] == "env":
        return len(parts) > 2 and parts[2] in SCORE_KEYS | TASK_KEYS
    return key in KEYS_OF_EVERY_ENV | _POOL_KEYS
