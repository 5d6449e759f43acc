"""Checking the `KEY=VALUE` arguments of `rollbus set` against a live run's config."""

from collections.abc import Sequence

from schemas.config.loading import dump_config, parse_config
from schemas.config.run import RunConfig
from schemas.config.steering import is_weight, value_of
from schemas.errors import ConfigError
from schemas.model.teacher import check_teacher_is_used
from schemas.runtime.live import loop_follows_settings
from schemas.runtime.run_dir import RunDir

_LOSS_KEYS = "kl_coef", "entropy_bonus", "distill_coef", "clip_low", "clip_high", "max_ratio", "max_divergence"
_KEYS = "trainer.lr", *(f"trainer.loss.{name}" for name in _LOSS_KEYS), "max_steps", "eval.every", "checkpoint.every"
_LOSS_ARGS = "trainer.loss.args."
_LONGEST_KEY = 200
_MOST_KEYS = 100
"""With `_LONGEST_KEY`, it keeps a request and its answer within one event."""


def checked_values(config: RunConfig, run_dir: RunDir, assignments: Sequence[str]) -> dict[str, int | float]:
    """Return the new values by key. Raises `ConfigError` for any that the config refuses, or the run cannot follow."""
    keys = [_key_of(assignment) for assignment in assignments]
    if len(keys) > _MOST_KEYS:
        raise ConfigError(f"one command changes at most {_MOST_KEYS} keys")
    if twice := [key for key in keys if keys.count(key) > 1]:
        raise ConfigError(f"{twice[0]} is given twice; to change it again at a later step, use --from")
    try:
        changed = parse_config(dump_config(config), run_dir.config, assignments)
    except ConfigError as error:
        raise ConfigError(str(error).removeprefix(f"{run_dir.config}: ")) from None
    for key in keys:
        _require_steerable(key, config, changed)
    if any(key.startswith("trainer.") for key in keys):
        _require_trainer_follows(config, changed, run_dir)
    return {key: value_of(changed, key) for key in keys}


def _key_of(assignment: str) -> str:
    key, equals, _ = assignment.partition("=")
    if not equals or not 0 < len(key.strip()) <= _LONGEST_KEY:
        raise ConfigError(f"expected KEY=VALUE, such as trainer.lr=1e-6, not {assignment!r:.200}")
    return key.strip()


def _require_steerable(key: str, config: RunConfig, changed: RunConfig) -> None:
    if is_weight(key):
        if value_of(config, key) is None:
            raise ConfigError(f"{key}: the run has no such environment; it trains on {', '.join(config.env)}")
    elif key.startswith(_LOSS_ARGS):
        if not (_is_number(value_of(config, key)) and _is_number(value_of(changed, key))):
            raise ConfigError(f"{key}: of trainer.loss.args, only a number that the config has can change, to a number")
    elif key not in _KEYS:
        raise ConfigError(
            f"{key} cannot change in a live run. Stop the run and resume it with --set {key}=..., or go on from any "
            "step with `rollbus fork`, which can also change what a resume refuses. `rollbus set --help` lists the "
            "keys that can change"
        )
    if isinstance(value := value_of(changed, key), int) and abs(value) >= 2**63:
        raise ConfigError(f"{key} is too large")


def _require_trainer_follows(config: RunConfig, changed: RunConfig, run_dir: RunDir) -> None:
    check_teacher_is_used(changed, scores=False)
    if loop := config.trainer.loop:
        if not loop_follows_settings(run_dir, loop):
            raise ConfigError(
                "trainer.loop has not read session.step_config so far, so it would ignore the change. Have it take "
                "its settings from there at each step, or stop the run and resume it with --set"
            )
    elif changed.trainer.loss.kl_coef and not config.trainer.loss.needs_reference:
        raise ConfigError(
            "trainer.loss.kl_coef needs the reference, and the trainer was started without it. Stop the run, and "
            "resume it with that --set. A run with trainer.loss.score_reference = true can raise kl_coef from 0"
        )


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and abs(value) < float("inf")
