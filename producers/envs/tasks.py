"""Tasks from the rows of a file or a dataset."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from producers.envs.api import Message, Task
from producers.envs.cells import MissingColumn, cell_or_none, parse_list, read_cell
from producers.envs.media import find_media_column, find_media_part
from producers.envs.tables import Rows, read_rows
from schemas.config.rollouts import EnvConfig
from schemas.errors import ConfigError
from schemas.runtime.user_code import require_extra

_VERL_ANSWER = "reward_model.ground_truth"


def read_tasks(config: EnvConfig, *, key: str, needs_answer: bool, any_answer: bool = False) -> list[tuple[str, Task]]:
    """Return each task with its place in the file or the dataset, for messages.

    With `needs_answer` each task must have text or a number as its answer, and with `any_answer` a value of any type.
    """
    if bool(config.tasks) == bool(config.dataset):
        raise ConfigError(f"{key}.tasks is required: the file of prompts. Or set {key}.dataset, but not both")
    if config.tasks and (config.subset or config.split != "train"):
        raise ConfigError(f"{key}: subset and split belong to a dataset, and a file of tasks is read whole")
    rows = read_rows(config.tasks, column=config.prompt_column) if config.tasks else _dataset(config, key)
    return [(place, _task(row, place, config, needs_answer, any_answer)) for place, row in rows]


def with_system_prompt(prompt: str | list[Message], system_prompt: str | None) -> str | list[Message]:
    if not system_prompt:
        return prompt
    messages: list[Message] = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    return [{"role": "system", "content": system_prompt}, *messages]


def stored_prompt(task: Task, config: EnvConfig) -> str | Sequence[Message]:
    """Return a task's prompt as its row holds it, with any padding. A run's identity is computed from this form."""
    cell = _cell(task.fields, config.prompt_column, "", None)
    return with_system_prompt(cell, config.system_prompt) if isinstance(cell, list) else task.prompt


def _dataset(config: EnvConfig, key: str) -> Rows:
    require_extra("datasets", "datasets", key=f"{key}.dataset")
    import datasets

    datasets.disable_progress_bars()
    if Path(str(config.dataset), "dataset_dict.json").exists():  # The two forms that `save_to_disk` writes.
        rows = datasets.load_from_disk(config.dataset)[config.split]
    elif Path(str(config.dataset), "state.json").exists():
        rows = datasets.load_from_disk(config.dataset)
    else:
        rows = datasets.load_dataset(config.dataset, config.subset, split=config.split)
    return ((f"{config.dataset}, row {number}", row) for number, row in enumerate(rows, start=1))


def _task(row: Any, place: str, config: EnvConfig, needs_answer: bool, any_answer: bool) -> Task:
    if not isinstance(row, dict):
        raise ConfigError(f"{place}: a task is an object with the column {config.prompt_column!r}, not {row!r:.80}")
    _refuse_media(find_media_column(row), place)
    cell = _cell(row, config.prompt_column, place, "prompt_column")
    from_arrow = not config.tasks or config.tasks.suffix.lower() == ".parquet"
    prompt = _read_prompt(_without_padding(cell) if from_arrow else cell, place)
    required = needs_answer or any_answer or config.answer_column != "answer"
    answer = _cell(row, config.answer_column, place, "answer_column" if required else None)
    if needs_answer and (isinstance(answer, bool | list | dict) or not str(answer).strip()):
        raise ConfigError(f"{place}: {config.reward} needs text or a number as the answer, not {answer!r:.80}")
    return Task(with_system_prompt(prompt, config.system_prompt), answer, row)


def _cell(row: Mapping[str, Any], column: str, place: str, required_by: str | None) -> Any:
    if not required_by:
        return cell_or_none(row, column)
    try:
        value = read_cell(row, column)
    except MissingColumn as found:
        is_verls = required_by == "answer_column" and cell_or_none(row, _VERL_ANSWER) is not None
        advice = f'. For verl\'s layout, set answer_column = "{_VERL_ANSWER}"' if is_verls else ""
        raise ConfigError(f"{place}: no column {column!r} ({required_by}); found only {found}{advice}") from None
    if value is None:
        raise ConfigError(f"{place}: the column {column!r} ({required_by}) is empty")
    return value


def _read_prompt(prompt: Any, place: str) -> str | list[Message]:
    if isinstance(prompt, str) and prompt.lstrip().startswith("["):
        parsed = parse_list(prompt, place)
        prompt = parsed if _are_messages(parsed) else prompt
    if isinstance(prompt, str) and prompt.strip():
        return prompt
    if _are_messages(prompt):
        _refuse_media(find_media_part(prompt), place)
        if all(_is_text(message.get("content")) or message.get("tool_calls") for message in prompt):
            return [{**message, "content": message.get("content")} for message in prompt]
    raise ConfigError(
        f"{place}: a prompt is text, or a list of messages with role and text content, not {prompt!r:.80}"
    )


def _without_padding(value: Any) -> Any:
    """Remove null fields at every depth. Arrow gives each struct of a column the fields of all the others, as nulls."""
    if isinstance(value, list) and value and isinstance(value[0], tuple):  # Arrow's map type.
        value = dict(value)
    if isinstance(value, dict):
        return {name: _without_padding(field) for name, field in value.items() if field is not None}
    if isinstance(value, list):
        return [_without_padding(item) for item in value]
    return value


def _refuse_media(found: str | None, place: str) -> None:
    if found:
        raise ConfigError(
            f"{place}: {found}, but rollbus trains on text alone, so the model would get only a placeholder"
        )


def _is_text(content: Any) -> bool:
    if isinstance(content, list):
        return bool(content) and all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content)
    return isinstance(content, str)


def _are_messages(value: Any) -> bool:
    def is_message(message: Any) -> bool:
        has_role = isinstance(message, dict) and isinstance(message.get("role"), str)
        return has_role and ("content" in message or "tool_calls" in message)

    return bool(value) and isinstance(value, list) and all(map(is_message, value))
