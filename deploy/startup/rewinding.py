"""A resume with changes: it goes back to the checkpoint, so that nothing which the changes made wrong is trained on."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from bus.payload_files import PayloadFiles
from bus.recording.catch_up import steps_to_catch_up
from bus.recording.config_history import ConfigHistory
from bus.recording.reader import Recording
from bus.recording.rewind import Rewind, plan_rewind, write_rewind
from bus.recording.segments import Damaged
from consumers.recorder.refill import Refill, plan_refill
from deploy.console.display import say
from deploy.console.wording import counted
from deploy.startup.code_checksums import code_checksums, earlier_checksums
from deploy.startup.differences import Difference, find_differences, first_lines
from deploy.startup.superseded_files import move_superseded_files
from schemas.config.loading import dump_shareable_config, load_config, parse_config
from schemas.config.run import RunConfig
from schemas.config.steering import changes_at, weights_of
from schemas.errors import ConfigError
from schemas.events import Event, Rewound, RunConfigured
from schemas.runtime.run_dir import RunDir

_DIFFERENCES_LISTED = 20


def configured_event(config: RunConfig) -> RunConfigured:
    """The event that records `config`, with the checksums of the user's code as it is now."""
    return RunConfigured(toml=dump_shareable_config(config), code=code_checksums(config))


@dataclass(frozen=True)
class ChangedResume:
    configured: RunConfigured
    differences: list[Difference]
    rewind: Rewind
    refill: Refill
    """What is left of the history after any damage, and so which checkpoint the run goes back to."""
    is_against_the_file: bool
    """Whether the earlier config is known only from `config.toml`, as in a run of format 1."""

    def lines(self) -> Iterator[str]:
        """What has changed, and what that costs."""
        yield "this resume changes the run:"
        yield from (f"  {line}" for line in self._listed())
        rewind = self.rewind
        if (recorded := self.refill.recording.checkpoint_step()) > rewind.step:
            yield f"the checkpoint of step {recorded} has been deleted"
        start = f"the checkpoint of step {rewind.step}" if rewind.step else "its start, since it has no checkpoint"
        if not rewind.superseded:
            yield f"it goes on from {start}, and nothing is lost"
        else:
            steps = rewind.last_committed - rewind.step
            groups = counted(len(rewind.superseded), "group")
            lost = f"{counted(steps, 'step')} and {groups}" if steps else groups
            yield f"it goes back to {start}: {lost} that followed are superseded, and their tasks are sampled again"
        if rewind.step and any(each.env for each in self.differences):
            yield "that checkpoint has learnt from the old rewards; `rollbus rescore` finds the first step that they touched"

    def carry_out(self) -> None:
        recording = self.refill.recording
        changed_envs = {each.env for each in self.differences if each.env}
        rewound = self.rewind.announce(self._listed(), changed_envs=changed_envs)
        for damage in self.refill.damage:
            say(f"warning: {damage.problem}")
        then: list[Event] = [self.configured, *self.refill.damage]
        # The files go first: once the rewind is written, a launch that follows a crash finds nothing left to do.
        if folder := move_superseded_files(recording.run_dir, rewound):
            say(f"the superseded metrics, evaluations and kept models are in {folder}")
        write_rewind(recording, self.rewind, rewound, then=then, also_abandoned=self.refill.abandoned)

    def _listed(self) -> list[str]:
        return first_lines(self.differences, _DIFFERENCES_LISTED)


def plan_changed_resume(run_dir: RunDir, config: RunConfig, configured: RunConfigured) -> ChangedResume | None:
    """Compare `config` with the one that the run last had. Return None if its history can go on as it is.

    It writes nothing, and must be called before `config.toml` is replaced.
    """
    recording = Recording(run_dir)
    # A fork that is only being queued may have yet to catch up. Its job compares the configs after that.
    if not recording.segments.last() or steps_to_catch_up(recording):
        return None
    recorded = _last_configured(recording)
    try:
        before = _config_of(recorded) if recorded else load_config(run_dir.config)
    except ConfigError as error:
        say(f"warning: the run's earlier settings cannot be read, so they are taken to be the same: {error}")
        return None
    if not (differences := find_differences(before, config, earlier_checksums(before, recorded), configured.code)):
        return None
    changes = changes_at(before, recording.control().settings, recording.committed_step() + 1)
    steered = {change.key: change.value for change in changes}
    differences = [replace(each, steered=steered.get(each.key)) for each in differences]
    refill = plan_refill(recording, PayloadFiles(run_dir))
    # The refill may have given up the last rewind's checkpoint. Going back further would undo a fork.
    if steps_to_catch_up(recording):
        return None
    # Unless the config changes them, the weights stay those that `rollbus set` may have given.
    weights = weights_of(config) if weights_of(config) != weights_of(before) else None
    step = _step_to_go_back_to(recording)
    configs = ConfigHistory(recording)
    of_the_step = configs.load(configs.recorded(step)) if step < recording.checkpoint_step() else before
    rewind = plan_rewind(recording, step, configured_weights=weights_of(of_the_step), weights=weights)
    return ChangedResume(configured, differences, rewind, refill, is_against_the_file=recorded is None)


def _step_to_go_back_to(recording: Recording) -> int:
    """That of the last checkpoint on disk, since the user deletes a diverged run's. A fork keeps the step it began at."""
    on_disk = recording.checkpoints().keys() & recording.run_dir.saved_checkpoints()
    if not on_disk:  # They may only be out of reach. The trainer says so, and their steps still count.
        return recording.checkpoint_step()
    later_rewinds = [mark for mark in recording.index.marks(Rewound.topic) if mark.step > max(on_disk)]
    return max([*on_disk, *(mark.step for mark in later_rewinds if recording.event(mark, Rewound).parent)])


def _last_configured(recording: Recording) -> RunConfigured | None:
    marks = recording.index.marks(RunConfigured.topic)
    try:
        return recording.event(marks[-1], RunConfigured) if marks else None
    except Damaged:  # `config.toml` then stands for it.
        return None


def _config_of(event: RunConfigured) -> RunConfig:
    return parse_config(event.toml, Path("the recorded config"))  # Its paths are absolute.
