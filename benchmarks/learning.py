"""`python -m benchmarks.learning NAME`: what a setting saves on the way to a held-out reward, over several seeds."""

import json
import signal
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import click

from bus.recording.reader import Recording
from schemas.events import Evaluated, GroupFinished
from schemas.runtime.run_dir import RunDir

_CONFIGS = Path(__file__).with_name("learning_tasks")
_FREE_PORTS = ("inference.server.port=0", "inference.backend_port=0")


@dataclass(frozen=True)
class _Comparison:
    """A config in `learning_tasks/`, run as it is and with `setting`, until `metric` of an evaluation reaches `target`."""

    setting: str
    metric: str
    target: float


_COMPARISONS = {
    "difficulty": _Comparison("env.mixed.difficulty={hard_weight = 1}", "eval/held_out/reward_mean", 0.8),
    "credit": _Comparison("env.turns.args.credit=true", "eval/turns/reward_mean", 0.8),
}


def _train(name: str, overrides: list[str], run_dir: RunDir) -> int | None:
    """Train until an evaluation reaches the target, and return its step. None if the run ends first."""
    comparison = _COMPARISONS[name]

    def reached() -> int | None:
        lines = run_dir.evaluations.read_text().splitlines() if run_dir.evaluations.exists() else []
        results = map(json.loads, lines)
        return next((each["step"] for each in results if (each[comparison.metric] or 0) >= comparison.target), None)

    command = [sys.executable, "-m", "rollbus", "run", str(_CONFIGS / f"{name}.toml"), "--out", str(run_dir.path)]
    command += [f"--set={each}" for each in (*_FREE_PORTS, *overrides)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as run:
        while run.poll() is None and reached() is None:
            time.sleep(0.2)
        if run.returncode:
            raise click.ClickException(f"the run exited with code {run.returncode}")
        run.send_signal(signal.SIGINT)
    return reached()


def _rollouts_until(step: int, run_dir: RunDir) -> int:
    """Count the rollouts that were sampled for training before the evaluation of `step`."""
    rollouts = 0
    for _, record in Recording(run_dir).history():
        if isinstance(record.event, Evaluated) and record.event.step == step:
            break
        if isinstance(record.event, GroupFinished):
            rollouts += len(record.event.rollouts)
    return rollouts


@click.command()
@click.argument("name", type=click.Choice(list(_COMPARISONS)))
@click.option("--seeds", default=3, show_default=True)
def main(name: str, seeds: int) -> None:
    """Train the tiny model with and without the setting NAME, and print the steps and rollouts that each run needed."""
    for seed in range(seeds):
        for label, overrides in ("without", []), ("with", [_COMPARISONS[name].setting]):
            with tempfile.TemporaryDirectory() as directory:
                run_dir = RunDir(Path(directory) / "run")
                step = _train(name, [f"seed={seed}", *overrides], run_dir)
                result = "not reached" if step is None else f"{step} steps, {_rollouts_until(step, run_dir)} rollouts"
                click.echo(f"seed {seed}, {label}: {result}")


if __name__ == "__main__":
    main()
