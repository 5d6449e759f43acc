"""A run's state as plain lines of text."""

import sys
from collections.abc import Iterator

from deploy.console import evaluation
from deploy.console.reward_trend import trend_lines
from deploy.console.status import Status
from deploy.console.waits import is_still_loading, names_by_state, own_waits, silent_engines
from deploy.console.wording import duration
from schemas.events import SUPERSEDED
from schemas.runtime.escaping import spell_out_controls
from schemas.runtime.live import EngineProgress, Progress
from schemas.runtime.run_dir import RunDir

_Figures = tuple[tuple[str, str, str], ...]
"""Each figure's name on the screen, its key in `metrics.jsonl`, and its format."""
_REWARDS: _Figures = (("reward", "reward_mean", ".3f"), ("all sampled", "sampled_reward_mean", ".3f"))
_TRAINING: _Figures = (
    ("entropy", "entropy", ".3g"),
    ("length", "completion_tokens", ",.1f"),
    ("loss", "loss", ".4f"),
    ("grad norm", "grad_norm", ".3g"),
    ("lag", "policy_lag", ".1f"),
)
_KLS: _Figures = (
    ("KL to reference", "ref_kl", ".2g"),
    ("KL to teacher", "teacher_kl", ".2g"),
    ("KL engine vs trainer", "mismatch_kl", ".2g"),
)
_STRAGGLER_SHARE_WORTH_SAYING = 0.25
_HEARTBEAT_LAG_S = 2
"""For this long after a step, a heartbeat may still name a wait from before the step."""


def printable(text: str) -> str:
    """Spell out the characters that a terminal would act on, in text from logs, models or users."""
    safe = spell_out_controls(text)
    return safe.encode(encoding := sys.stdout.encoding or "utf-8", "backslashreplace").decode(encoding)


def step_line(progress: Progress) -> str:
    return "  ".join(step_rows(progress))


def step_rows(progress: Progress) -> list[str]:
    """The last step's figures, in rows that fit 80 columns: the reward, the training, the KLs, and the pace."""

    def figures(chosen: _Figures) -> list[str]:
        values = ((word, progress.metrics.get(key), form) for word, key, form in chosen)
        return [f"{word} {value:{form}}" for word, value, form in values if value is not None]

    first = [f"step {progress.step}/{progress.max_steps}", *figures(_REWARDS)]
    rows = [[*first, "paused"] if progress.paused else first, figures(_TRAINING), figures(_KLS), _pace(progress)]
    return ["  ".join(row) for row in rows if row]


def step_lines(progress: Progress) -> list[str]:
    """Rows on a terminal, and anywhere else one line, which is easier to search."""
    return step_rows(progress) if sys.stdout.isatty() else [step_line(progress)]


def _pace(progress: Progress) -> list[str]:
    parts = []
    if progress.tokens_per_s is not None:
        parts.append(f"{progress.tokens_per_s:,.0f} tokens/s")
    if progress.seconds_left is not None and progress.step < progress.max_steps and not progress.ended_because:
        parts.append(f"{duration(progress.seconds_left)} left")
    if truncated := progress.metrics.get("truncated"):
        parts.append(f"{_percent(truncated)} truncated")
    if dropped := sum(count for reason, count in progress.dropped.items() if reason != SUPERSEDED):
        parts.append(f"{dropped} dropped")
    return parts


def detail_lines(progress: Progress) -> Iterator[str]:
    if progress.opened:
        yield groups_line(progress)
    yield from setting_lines(progress)
    yield from truncation_lines(progress)
    yield from straggler_lines(progress)
    yield from evaluation_lines(progress)
    yield from engine_lines(progress)


def setting_lines(progress: Progress) -> list[str]:
    return [f"rollbus set: {change}" for change in progress.changed_settings]


def edited_config_line(run_dir: RunDir) -> str:
    return (
        f"warning: {run_dir.config} has been edited, which changes nothing until the run is resumed with it. "
        "To change a live run, use `rollbus set`"
    )


def warning_lines(progress: Progress) -> list[str]:
    return [f"warning: {warning}" for warning in progress.warnings]


def truncation_lines(progress: Progress) -> Iterator[str]:
    if progress.last_truncation:
        step, share = progress.last_truncation
        yield f"warning: packer.max_tokens truncated {_percent(share)} of step {step}'s samples, whose ends are not trained on"


def straggler_lines(progress: Progress) -> Iterator[str]:
    if progress.straggler_share >= _STRAGGLER_SHARE_WORTH_SAYING:
        yield (
            f"waiting for slow groups idles the trainer {progress.straggler_share:.0%} of the time; "
            'raise packer.max_policy_lag, set packer.late_groups = "train", or lower rollouts.timeout_s'
        )


def _percent(share: float) -> str:
    return f"{100 * share:.3g}%"


def engine_lines(progress: Progress) -> Iterator[str]:
    """Say what each engine serves, or why it does not. While all are loading, there is nothing to say."""
    if all(map(is_still_loading, progress.engines)):
        return
    states = {engine.name: _engine_state(engine) for engine in progress.engines}
    for state, names in names_by_state(states).items():
        yield f"{', '.join(names)}: {state}"


def _engine_state(engine: EngineProgress) -> str:
    if is_still_loading(engine):
        return "starting"
    if engine.problem:
        return f"not serving yet: {engine.problem}" if engine.is_starting else f"out of rotation: {engine.problem}"
    return f"serving {engine.label or 'nothing'}"


def evaluation_lines(progress: Progress) -> Iterator[str]:
    if progress.evaluation:
        yield from evaluation.evaluation_lines(progress.evaluation["step"], progress.evaluation)
        yield from evaluation.unjudged_lines(progress.evaluation)


def status_lines(status: Status) -> Iterator[str]:
    state = "starting" if status.starting else "running"
    yield (state + (f" at {status.url}" if status.url else "")) if status.running else "not running"
    if status.progress:
        yield from step_lines(status.progress)
        yield from trend_lines(status.recent_rewards)
        yield from detail_lines(status.progress)
        yield from warning_lines(status.progress)
    if status.stalled and status.progress and status.quiet_s is not None:
        yield f"no new step for {duration(status.quiet_s)}"
    notes = _process_notes(status)
    for entry in status.processes:
        yield f"  {entry.name:<16} pid {entry.pid:<8} {notes.pop(entry.name, entry.url or '')}".rstrip()
    yield from (f"  {name:<29} {note}" for name, note in notes.items())  # Engines that the launcher did not start.
    listed = {entry.url for entry in status.processes}
    for url in status.teachers:
        if url not in listed:  # A server of the user's, or a replica that is being replaced.
            yield f"  {'teacher':<29} {url}"


def _process_notes(status: Status) -> dict[str, str]:
    """By name, what to say of a process. Outside a stall, only the trainer's wait tells where a step's time goes."""
    if not status.stalled:
        if (status.quiet_s or 0) < _HEARTBEAT_LAG_S:
            return {}
        trainers = [each.name for each in status.processes if each.role == "trainer" and each.name in status.waiting]
        return {name: f"waiting for {status.waiting[name]}" for name in trainers[:1]}
    notes = {name: f"waiting for {what}" for name, what in own_waits(status.waiting, status.progress).items()}
    urls = {entry.name: entry.url for entry in status.processes}
    for name, problem in silent_engines(status.progress).items():
        url = urls.get(name)
        notes[name] = f"no answer yet from {url}, see logs/{name}.log" if url else f"not serving yet: {problem}"
    return notes


def groups_line(progress: Progress) -> str:
    reasons = ", ".join(f"{reason} {count}" for reason, count in sorted(progress.dropped.items()))
    line = f"groups: {progress.opened} opened, {progress.pending} pending, {sum(progress.dropped.values())} dropped"
    return f"{line} ({reasons})" if reasons else line
