"""A packer's part in `rollbus set`: it decides from which step a request holds, and answers it on the log.

No packer commits a step while it knows of an open request. Decisions are chained, so once any decision follows the
request, every later one is made by a packer that knows of it. The next step is then certain, and a packer answers.
"""

import math

from msgspec.structs import replace

from bus.ledger import Ledger
from bus.service import Service
from bus.steering import has_open_request, untrained_groups
from consumers.packer.decisions import totals_after
from schemas.config.run import RunConfig
from schemas.config.steering import (
    config_at,
    is_weight,
    last_step_of,
    standing_changes,
    value_of,
    weights_of,
)
from schemas.errors import ConfigError
from schemas.events import DropsCommitted, SettingChange, SettingsChanged
from schemas.events.steering import SettingsAnswer, SettingsRequest
from schemas.task_order import TaskOrder

MAX_CHANGES = 1000
"""They all have to fit in one event."""
_ANSWERS_KEPT = 8


async def answer_requests(service: Service[Ledger], config: RunConfig) -> None:
    """Answer each request for other settings, for ever."""
    ledger = service.ledger
    while True:
        settings = await service.until(lambda: ledger.settings if has_open_request(ledger) else None)
        is_fenced = ledger.last.get(DropsCommitted.topic, 0) > ledger.last[SettingsChanged.topic]
        if is_fenced or ledger.ends_run:
            await service.propose(answered(settings, ledger, config))
        else:
            await service.propose(DropsCommitted(drops=[], totals=totals_after(ledger, [], [])))


async def retire_overridden(service: Service[Ledger], config: RunConfig) -> None:
    """End the changes that a resume's `config` overrides, so that a later resume with the old value revives none.

    It waits for a step, because a resume that is refused as it starts leaves the run as it was.
    """
    ledger, before = service.ledger, service.ledger.trained
    trained = await service.until(lambda: None if ledger.trained is before else ledger.trained)
    while (settings := ledger.settings) and (retired := retire(settings, config, trained.step - 1)) != settings:
        await service.propose(retired)


def retire(settings: SettingsChanged, config: RunConfig, last_step: int) -> SettingsChanged:
    """End the changes that `config` overrides at `last_step`, and forget those that had not begun by then."""
    standing, changes = standing_changes(config, settings), []
    for change in settings.changes:
        if change.last_step is not None or change in standing:
            changes.append(change)
        elif change.step <= last_step:
            changes.append(replace(change, last_step=last_step))
    return replace(settings, changes=changes)


def answered(settings: SettingsChanged, ledger: Ledger, config: RunConfig) -> SettingsChanged:
    """Carry out the open request or refuse it. `ledger` must have every step that was committed without knowing of it."""
    request = settings.request
    assert request
    try:
        made = [_change(key, request, ledger, config) for key in request.values]
        first_steps = {change.key: change.step for change in made}
        standing = standing_changes(config, settings)
        cancelled = [change for change in standing if change.step >= first_steps.get(change.key, math.inf)]
        changes = [change for change in settings.changes if change not in cancelled] + made
        _check_together(SettingsChanged(changes=changes), config)
        answer = SettingsAnswer(id=request.id, made=made, cancelled=cancelled)
    except ConfigError as error:
        changes, answer = settings.changes, SettingsAnswer(id=request.id, refusal=str(error))
    return SettingsChanged(changes=changes, answers=[*settings.answers, answer][-_ANSWERS_KEPT:])


def _change(key: str, request: SettingsRequest, ledger: Ledger, config: RunConfig) -> SettingChange:
    committed, last_step = ledger.totals.step, last_step_of(config, ledger.settings)
    if committed >= last_step or ledger.ends_run:
        remedy = "" if ledger.ends_run else " and a larger max_steps"
        raise ConfigError(
            f"the run is ending: its last step, {committed}, is committed. Once it has finished, resume it with "
            f"--set{remedy}"
        )
    earliest = _first_unopened_step(ledger, config) if is_weight(key) else committed + 1
    step, value = request.step or earliest, request.values[key]
    if step < earliest:
        taken = "may have their tasks already" if is_weight(key) else "are committed"
        raise ConfigError(
            f"the steps through {earliest - 1} {taken}, so {key} can change from step {earliest} at the earliest. "
            "Leave out --from, or go back with `rollbus fork`"
        )
    if step > last_step:
        raise ConfigError(f"{key} would change from step {step}, and the run ends at {last_step}; set max_steps first")
    if key == "max_steps" and value < step:
        raise ConfigError(
            f"max_steps would change from step {step}, so it must be at least that. To end sooner, stop the run"
        )
    return SettingChange(step=step, key=key, value=value, configured=value_of(config, key))


def _first_unopened_step(ledger: Ledger, config: RunConfig) -> int:
    """The first step for which no worker can have opened a group, not even one that has yet to see the request."""
    opened_through = ledger.totals.step + math.ceil(untrained_groups(ledger) / config.packer.groups_per_step)
    if ledger.served_step is None:
        return opened_through + 1
    return max(opened_through, ledger.served_step + config.packer.max_policy_lag + 1) + 1


def _check_together(settings: SettingsChanged, config: RunConfig) -> None:
    if len(settings.changes) > MAX_CHANGES:
        raise ConfigError(f"a run takes at most {MAX_CHANGES} changes; stop it, and resume it with --set")
    for step in {change.step for change in settings.changes if is_weight(change.key)}:
        TaskOrder.of(None, weights_of(config_at(config, settings, step)))
