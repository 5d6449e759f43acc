"""A fork's config: the one that its parent had at the fork's step, with the user's overrides."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tomli_w

from bus.recording.config_history import ConfigHistory
from deploy.forking.cut import Cut
from deploy.startup.code_checksums import earlier_checksums
from deploy.startup.differences import Difference
from schemas.config.loading import dump_config, dump_shareable_config, load_config, parse_config
from schemas.config.moved_files import after_any_move, has_moved
from schemas.config.run import RunConfig
from schemas.config.steering import config_at
from schemas.config.toml_text import parse_toml
from schemas.errors import ConfigError
from schemas.events import RunConfigured, SettingsChanged

Table = dict[str, Any]

_WHERE_IT_RUNS = "inference", "bus", "monitor", "supervisor", "slurm", "recording"
"""A fork has these sections as they are today, whichever step it goes back to."""
_IN_THE_WORKING_DIRECTORY = Path("the fork's config")
"""As a config's path, this makes relative paths in it begin at the working directory."""


@dataclass(frozen=True)
class ForkSettings:
    recorded: RunConfig
    """The parent's at the fork's step, as it was launched."""
    before: RunConfig
    """The same, with the changes of `rollbus set`."""
    code_before: dict[str, str]
    config: RunConfig
    """The fork's."""
    left_behind: list[Difference]
    """What the parent changed after the fork's step, and the fork does not have."""


def fork_settings(cut: Cut, overrides: Sequence[str], unset: Sequence[str] = ()) -> ForkSettings:
    """Work out the fork's config. It begins with `config.toml`, which has what a recording leaves out, such as secrets."""
    configs = ConfigHistory(cut.parent)
    source = configs.recorded(cut.settings_step)
    recorded, latest = configs.load(source), configs.load(configs.latest())
    present = load_config(cut.parent.run_dir.config)
    table = _undone(_table(present), then=_table(recorded), latest=_table(latest))
    table |= {key: value for key, value in _table(present).items() if key in _WHERE_IT_RUNS}
    table["model"] = _table(present)["model"] | {
        "dtype": table["model"]["dtype"]
    }  # The model cannot change, but may move.
    _start_own_wandb_run(table)
    steered = _steered(cut)
    inherited = config_at(parse_config(tomli_w.dumps(table), _IN_THE_WORKING_DIRECTORY), steered, cut.step)
    today = config_at(present, cut.parent.control().settings, max(cut.parent.committed_step(), cut.step))
    if inherited.trainer.lr_decay == "constant" or inherited.max_steps <= cut.step:  # No schedule depends on it.
        inherited = inherited.model_copy(update={"max_steps": max(inherited.max_steps, today.max_steps)})
    config = parse_config(tomli_w.dumps(_without(_table(inherited), unset)), _IN_THE_WORKING_DIRECTORY, overrides)
    decided = {each.key for each in all_differences(inherited, config)}
    return ForkSettings(
        recorded=recorded,
        before=config_at(recorded, steered, cut.step),
        code_before=earlier_checksums(recorded, source if isinstance(source, RunConfigured) else None),
        config=config,
        left_behind=[
            each
            for each in all_differences(inherited, today)
            if each.key not in decided and not each.key.startswith(_WHERE_IT_RUNS)
        ],
    )


def all_differences(before: RunConfig, now: RunConfig) -> list[Difference]:
    """Every setting that differs, but for files that have moved and the keys that may hold secrets."""
    was, new = (parse_toml(dump_shareable_config(each)) for each in (before, now))
    return list(_differences(was, new, prefix=""))


def _differences(before: Table, now: Table, prefix: str) -> Iterator[Difference]:
    for key in before | now:
        was, value = before.get(key), now.get(key)
        if isinstance(was, dict) and isinstance(value, dict):
            yield from _differences(was, value, f"{prefix}{key}.")
        elif repr(was) != repr(value) and not has_moved(was, value):  # As text, since a NaN equals nothing.
            yield Difference(prefix + key, was, value)


def _steered(cut: Cut) -> SettingsChanged | None:
    marks = [] if cut.is_parents_start else cut.marks(SettingsChanged.topic)
    return cut.parent.event(marks[-1], SettingsChanged) if marks else None


def _table(config: RunConfig) -> Table:
    return parse_toml(dump_config(config))


def _without(table: Table, keys: Sequence[str]) -> Table:
    """Take the dotted `keys` out of `table`, and return it. TOML has no value with which `--set` could do that."""
    for key in keys:
        *sections, last = key.split(".")
        section: Any = table
        for name in sections:
            section = section.get(name) if isinstance(section, dict) else None
        if not isinstance(section, dict) or section.pop(last, None) is None:
            raise ConfigError(f"--unset {key!r:.200}: the run has no such setting at that step")
    return table


def _undone(present: Table, *, then: Table, latest: Table) -> Table:
    """Take out of `present` what resumes have changed between `then` and `latest`. A file that has moved is followed."""
    table = dict(present)
    for key in then | latest:
        old, new, value = then.get(key), latest.get(key), present.get(key)
        if isinstance(old, dict) and isinstance(new, dict) and isinstance(value, dict):
            table[key] = _undone(value, then=old, latest=new)
        elif old is None:
            table.pop(key, None)
        elif old != new:
            table[key] = after_any_move(old, value)
    return table


def _start_own_wandb_run(table: Table) -> None:
    """Give the fork a run of its own in the parent's Weights & Biases project."""
    if wandb := table["monitor"].get("wandb"):
        wandb.pop("name", None)
        wandb.pop("run_id", None)
        if wandb["mode"] == "shared":
            wandb["mode"] = "online"
