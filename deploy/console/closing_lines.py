"""What a launcher says when its run has finished."""

import json
from collections.abc import Iterator
from pathlib import Path

from bus.recording.best_model import read_best
from deploy.console.lines import evaluation_lines, groups_line, step_lines, truncation_lines, warning_lines
from deploy.console.wording import duration
from schemas.model.lora_serving import ADAPTER_DIRECTORY
from schemas.runtime.live import Progress
from schemas.runtime.mode import ReplayPlan, RunMode
from schemas.runtime.run_dir import RunDir


def finished_already(weights: Path) -> str:
    return f"the run has finished already; a larger max_steps would go on from it\nfinal weights: {weights}"


def closing_lines(run_dir: RunDir, mode: RunMode, progress: Progress | None, seconds: float) -> Iterator[str]:
    replay = mode.replay
    if progress:
        yield from step_lines(progress)
        if replay:
            yield from _comparison(run_dir, replay)
        else:
            yield groups_line(progress)
            yield from evaluation_lines(progress)
        yield from truncation_lines(progress)
        yield from warning_lines(progress)
        if progress.ended_because:
            yield f"no signal is left, so the run ends at step {progress.step}: {progress.ended_because}"
            if run_dir.checkpoint(progress.step).exists():
                yield f"checkpoint: {run_dir.checkpoint(progress.step)}"
    yield f"finished in {duration(seconds)}"
    yield f"run directory: {run_dir.path}"
    if best := read_best(run_dir):
        yield f"best model, of step {best.step}: {run_dir.best_model}"
    labels = {engine.label for engine in progress.engines if engine.label} if progress else set()
    if replay:
        labels = {path.name for path in run_dir.weights.glob(f"{replay.last_step}-*")}
    elif progress and not labels:  # A fork that trains no further can end before any engine has started.
        labels = {path.name for path in run_dir.weights.glob(f"{progress.step}-*")}
    if len(labels) == 1 and (label := labels.pop()):
        yield f"final weights: {run_dir.published_weights(label)}"
        if (adapter := run_dir.published_weights(label) / ADAPTER_DIRECTORY).is_dir():
            yield f"final adapter: {adapter}"


def _comparison(run_dir: RunDir, replay: ReplayPlan) -> Iterator[str]:
    """Compare a replay's losses and gradient norms with the recorded ones."""
    lines = [json.loads(line) for line in run_dir.metrics.read_bytes().splitlines()]
    for name in "loss", "grad_norm":
        pairs = [(line["step"], line.get(name), replay.recorded.get(line["step"], {}).get(name)) for line in lines]
        gaps = [(abs(now - then), step) for step, now, then in pairs if now is not None and then is not None]
        if gaps:
            gap, step = max(gaps)
            found = (
                f"differs from the recording by at most {gap:.3g}, at step {step}" if gap else "equals the recording's"
            )
            yield f"{name} of {len(gaps)} steps {found}"
