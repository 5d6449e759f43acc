"""The closing sequence that every launcher goes through after its last process."""

import signal

from bus.recording.evaluations import read_summaries
from deploy.console.closing_lines import closing_lines
from deploy.console.display import say
from deploy.console.evaluation import evaluation_table, unjudged_lines, unscored_environments
from deploy.console.trained_steps import saved_lines
from deploy.console.wording import duration
from deploy.startup.resume import release_bus
from schemas.config.bus import BusConfig
from schemas.errors import EXIT_FAILED
from schemas.runtime.live import read_progress
from schemas.runtime.mode import RunMode
from schemas.runtime.run_dir import RunDir


def close_run(bus: BusConfig, run_dir: RunDir, mode: RunMode, stopped_by: signal.Signals | None, seconds: float) -> int:
    """Tell the user how the run ended, and return the exit code. `stopped_by` is None for a run that has finished."""
    if stopped_by is not None:
        say(f"stopped by {stopped_by.name}")
        if mode.generates:
            for line in saved_lines(run_dir):
                say(line)
        return 128 + stopped_by if mode.name != "serve" else 0  # A signal is the normal end of serving.
    if mode.only_evaluates:
        return _close_evaluation(run_dir, seconds)
    release_bus(bus, run_dir)
    for line in closing_lines(run_dir, mode, read_progress(run_dir), seconds):
        say(line)
    return 0


def _close_evaluation(run_dir: RunDir, seconds: float) -> int:
    metrics = read_summaries(run_dir)[-1].metrics
    for line in (*evaluation_table(metrics), *unjudged_lines(metrics)):
        say(line)
    say(f"finished in {duration(seconds)}")
    say(f"results: {run_dir.evaluations}")
    if unscored := unscored_environments(metrics):
        say(f"error: no task of {', '.join(unscored)} was scored; `rollbus inspect` gives each task's reason")
        return EXIT_FAILED
    return 0
