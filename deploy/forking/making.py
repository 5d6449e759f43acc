"""Making a fork's directory. Nothing is written to the parent, which may be running."""

import shutil
from collections.abc import Callable, Iterator, Sequence

import msgspec

from bus.recording.catch_up import steps_to_catch_up
from bus.recording.config_history import ConfigHistory
from bus.recording.history import History
from bus.recording.reader import Recording
from bus.recording.rewind import plan_rewind, write_rewind
from bus.recording.segments import Damaged
from bus.task_rewards import TaskRewards
from deploy.console.display import say
from deploy.forking import sharing
from deploy.forking.checks import ForkChanges, check_settings, find_fork_changes, fork_warnings
from deploy.forking.cut import Cut, find_cut, write_cut
from deploy.forking.lineage import copy_identity, identity_holder, keep_lineage
from deploy.forking.replay_config import cost_lines, plan_replays
from deploy.forking.settings import ForkSettings, fork_settings
from deploy.forking.start import last_trained_step, share_earlier_checkpoints, share_start
from deploy.startup.differences import first_lines
from deploy.startup.identity import Identity, write_identity
from deploy.startup.preflight import check_contents, check_inputs
from deploy.startup.rewinding import configured_event
from deploy.startup.snapshots import with_snapshots
from schemas.config.loading import dump_config
from schemas.config.run import RunConfig
from schemas.config.steering import weights_of
from schemas.errors import RunError
from schemas.events import Event, Parent, PauseSet, RosterChanged, RunConfigured, SettingsChanged, StepTrained
from schemas.runtime.files import sync
from schemas.runtime.mode import RunMode
from schemas.runtime.run_dir import RunDir

_CHANGES_LISTED = 40


def make_fork(
    parent_dir: RunDir,
    step: int,
    out: RunDir,
    overrides: Sequence[str],
    *,
    unset: Sequence[str] = (),
    check: Callable[[RunConfig], None] | None = None,
) -> RunConfig:
    """Write the fork of `parent_dir` at `step`, say what it changes, and return its config.

    `out` appears whole or not at all. `check` may refuse the config before anything is written.
    """
    parent = History(parent_dir, _warn)
    _check_request(parent, step, out)
    cut = find_cut(parent.recording, step)
    settings = fork_settings(cut, overrides, unset)
    check_settings(cut, settings)
    if check:
        check(settings.config)
    draft = RunDir(out.path.with_name(f".{out.path.name}.draft"))
    shutil.rmtree(draft.path, ignore_errors=True)
    try:
        config = _write_fork(parent, cut, settings, draft)
        sharing.sync_directory(draft.path)
        draft.path.rename(out.path)  # It takes the place of an empty directory, and of no other.
        sync(out.path.parent)
    except OSError as error:
        raise RunError(f"cannot make the fork {out.path}: {error}") from None
    finally:
        shutil.rmtree(draft.path, ignore_errors=True)
    return config


def catch_up_lines(run_dir: RunDir, config: RunConfig, *, on_gpus: bool) -> Iterator[str]:
    """What the fork's launcher will have to train again."""
    recording = Recording(run_dir)
    if steps := steps_to_catch_up(recording):
        yield from cost_lines(recording, plan_replays(recording, steps, config), on_gpus=on_gpus)


def _check_request(parent: History, step: int, out: RunDir) -> None:
    directory = parent.run_dir.path
    if parent.run_dir.replay_plan.exists():
        raise RunError(f"{directory} holds a replay, which has only some of a run's groups; fork the run itself")
    if step > (last := last_trained_step(parent)):
        raise RunError(f"cannot fork at step {step}: the last trained step in the recording of {directory} is {last}")
    if step:
        parent.step(step)
    if out.path.is_relative_to(directory):
        raise RunError(f"a fork must outlive its parent, so choose an --out that is not in {directory}")
    if out.path.exists() and any(out.path.iterdir()):
        resume = f", or go on with `rollbus run {out.config} --out {out.path}`" if out.holds_a_run else ""
        raise RunError(f"{out.path} is not empty; choose another --out{resume}")


def _write_fork(parent: History, cut: Cut, settings: ForkSettings, draft: RunDir) -> RunConfig:
    draft.create()
    config, identity = _check_inputs(cut, settings, draft)
    configured = configured_event(config)
    changes = find_fork_changes(cut, settings, identity, configured.code)
    for line in _announcement(cut, settings, changes):
        say(line)
    start = _share_files(parent, cut, draft)
    write_cut(cut, draft, start, _warn)
    _rewind(cut, settings, changes, configured, draft)
    _write_metrics(draft)
    if config.difficulty:
        _write_task_rewards(config, draft)
    keep_lineage(cut, draft)
    write_identity(draft, identity)
    draft.config.write_text(dump_config(config), encoding="utf-8")
    if start == cut.step:
        say("no step must be trained again" + (f", since step {start} has a checkpoint" if start else ""))
    return config


def _check_inputs(cut: Cut, settings: ForkSettings, draft: RunDir) -> tuple[RunConfig, Identity]:
    """Make the checks of a launch that a login node can make. Return the config with its snapshots, and its identity."""
    config, parent = settings.config, cut.parent.run_dir
    mode = RunMode("train", config.max_steps)
    mixture = check_inputs(config, draft, mode)
    config = with_snapshots(config, parent, mode)
    # It names the model of a teacher's server, which then has to be reached from here only if it is another.
    copy_identity(identity_holder(parent, cut.settings_step), draft)
    identity = check_contents(config, draft, mode, mixture, reaches_servers=config.teacher != settings.before.teacher)
    assert identity
    return config, identity


def _announcement(cut: Cut, settings: ForkSettings, changes: ForkChanges) -> Iterator[str]:
    yield f"forking {cut.parent.run_dir.path} at step {cut.step}, " + ("with:" if changes.lines else "with no change")
    yield from (f"  {line}" for line in first_lines(changes.lines, _CHANGES_LISTED))
    if settings.left_behind:
        yield f"the fork leaves out what the parent changed after step {cut.step}, unless a --set gives it:"
        yield from (f"  {line}" for line in first_lines(settings.left_behind, _CHANGES_LISTED))
    if settings.config.max_steps == cut.step:
        yield f"max_steps is {cut.step}, so the fork only publishes that step's weights; a larger one would train on"
    yield from (f"warning: {line}" for line in fork_warnings(cut, settings, changes))


def _share_files(parent: History, cut: Cut, draft: RunDir) -> int:
    """Share all but the recording, and return the step of the checkpoint from which the fork reaches its own."""
    if no_links := sharing.why_no_links(parent.recording.segments.path(1), draft):
        _warn(f"the fork cannot have hard links to its parent's files ({no_links}), so they are copied")
    configs = ConfigHistory(cut.parent)
    sources = [source for _, source in configs.stretches(range(1, cut.step + 1))]
    sources += [cut.parent.event(mark, RunConfigured) for mark in cut.marks(RunConfigured.topic)]
    most = max((configs.load(source).packer.groups_per_step for source in sources), default=1)
    sharing.share_payloads(parent.run_dir, draft, opened=cut.opened, most_groups_per_step=most)
    start = share_start(parent, draft, cut.step, _warn)
    if not no_links:
        share_earlier_checkpoints(parent, draft, start)
    sharing.share_evaluations(parent.run_dir, draft, cut.step)
    return start


def _rewind(cut: Cut, settings: ForkSettings, changes: ForkChanges, configured: RunConfigured, draft: RunDir) -> None:
    """Supersede the groups that the step left pending, record the lineage, and end what was only the parent's."""
    recording, parent = Recording(draft), cut.parent.run_dir
    rewind = plan_rewind(
        recording,
        cut.step,
        configured_weights=weights_of(settings.recorded),
        weights=weights_of(settings.config),
        restarted=changes.restarted,
    )
    lineage = Parent(run_id=parent.run_id, path=str(parent.path))
    rewound = rewind.announce(
        first_lines(changes.lines, _CHANGES_LISTED), changed_envs=changes.changed_envs, parent=lineage
    )
    endings: list[Event] = [SettingsChanged(changes=[]), RosterChanged(engines=[])]
    if recording.control().paused:
        endings.append(PauseSet(paused=False))
    then = [configured, *(event for event in endings if cut.marks(event.topic))]
    write_rewind(recording, rewind, rewound, then=then)


def _write_metrics(draft: RunDir) -> None:
    """Write `metrics.jsonl` from the events, since a live parent's trainer may cut its file back at any time."""
    recording = Recording(draft)
    trained = {mark.step: mark for mark in recording.index.marks(StepTrained.topic)}
    with draft.metrics.open("wb") as file:
        for _, record in recording.readable((trained[step] for step in sorted(trained)), _warn):
            assert isinstance(record.event, StepTrained)
            file.write(msgspec.json.encode(record.event.metrics) + b"\n")


def _write_task_rewards(config: RunConfig, draft: RunDir) -> None:
    """Read the whole history for each task's latest reward. The parent's table has those of later steps."""
    rewards = TaskRewards(config.difficulty)
    try:
        for _, record in Recording(draft).history():
            rewards.note(record.event)
    except Damaged:
        _warn("the parent's recording is damaged, so sampling by difficulty takes every task as new")
    else:
        rewards.save(draft)


def _warn(message: str) -> None:
    say(f"warning: {message}")
