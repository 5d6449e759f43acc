"""Tasks from a file."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from producers.envs.api import Task
from schemas.config.rollouts import EnvConfig
from schemas.errors import ConfigError


def read_tasks(path: Path, config: EnvConfig) -> list[Task]:
    return [_task(row, place, config) for place, row in _json_lines(path)]


def _json_lines(path: Path) -> Iterator[tuple[str, Any]]:
    try:
        with path.open(encoding="utf-8-sig") as file:
            for number, line in enumerate(file, start=1):
                if line.strip():
                    try:
                        yield f"{path}, line {number}", json.loads(line)
                    except json.JSONDecodeError as error:
                        raise ConfigError(
                            f"{path}, line {number}: not JSON ({error.msg}, column {error.colno})"
                        ) from None
    except OSError as error:
        raise ConfigError(f"cannot read the tasks in {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ConfigError(f"{path} is not UTF-8; save it as UTF-8") from None


def _task(row: Any, place: str, config: EnvConfig) -> Task:
    if not isinstance(row, dict) or config.prompt_column not in row:
        found = f"only {', '.join(row)}" if isinstance(row, dict) and row else f"{row!r:.80}"
        raise ConfigError(f"{place}: no column {config.prompt_column!r} (prompt_column); found {found}")
    prompt = row[config.prompt_column]
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) and prompt.strip() else prompt
    if not (messages and isinstance(messages, list) and all(map(_is_message, messages))):
        raise ConfigError(f"{place}: a prompt is text, or a list of messages with role and content, not {prompt!r:.80}")
    if config.reward == "exact_match" and row.get(config.answer_column) is None:
        raise ConfigError(f"{place}: no column {config.answer_column!r} (answer_column), which the reward needs")
    if config.system_prompt:
        prompt = [{"role": "system", "content": config.system_prompt}, *messages]
    return Task(prompt, row.get(config.answer_column), row)


def _is_message(message: Any) -> bool:
    return isinstance(message, dict) and isinstance(message.get("role"), str) and "content" in message
