"""A run's mode: whether it trains, replays a recording, or only serves or evaluates a model."""

from dataclasses import dataclass
from typing import Literal

import msgspec

from schemas.config.steering import steered_max_steps
from schemas.errors import RecordingError
from schemas.events import SettingsChanged
from schemas.runtime.run_dir import RunDir

ModeName = Literal["train", "replay", "serve", "evaluate"]


class ReplayPlan(msgspec.Struct, frozen=True, kw_only=True):
    first_step: int
    last_step: int
    recorded: dict[int, dict[str, float | None]]
    """By step, the loss and the gradient's norm that the original run had."""


@dataclass(frozen=True)
class RunMode:
    """What a run consists of. Each process resolves it once, as it starts, and passes it down."""

    name: ModeName
    last_step: int
    """The step after which the run ends, before any `rollbus set`: see `steered_last_step`.

    A replay need not end at `max_steps`, on which its learning rate depends.
    """
    replay: ReplayPlan | None = None

    def steered_last_step(self, settings: SettingsChanged | None) -> int:
        """The step after which the run ends, given the `settings` of its ledger."""
        return steered_max_steps(self.last_step, settings) if self.name == "train" else self.last_step

    @property
    def trains(self) -> bool:
        """Whether it has a log, packers and a trainer."""
        return self.name in ("train", "replay")

    @property
    def needs_engines(self) -> bool:
        """Whether it has engines and a router, its own or the user's."""
        return self.name != "replay"

    @property
    def generates(self) -> bool:
        """Whether workers sample new rollouts, and so whether it has an engine admin and evaluations."""
        return self.trains and self.needs_engines

    @property
    def only_evaluates(self) -> bool:
        """Whether it is `rollbus eval`: engines, a router and one evaluator, with no log."""
        return self.name == "evaluate"


EVALUATION = RunMode("evaluate", last_step=0)


def resolve_mode(run_dir: RunDir, max_steps: int, *, serve: bool = False) -> RunMode:
    """Work out the mode of the run in `run_dir`. Only a launcher knows that a run is to `serve`."""
    if serve:
        return RunMode("serve", last_step=0)
    if plan := read_replay_plan(run_dir):
        return replay_mode(plan)
    return RunMode("train", max_steps)


def replay_mode(plan: ReplayPlan) -> RunMode:
    """Its steps may lie past the config's `max_steps`, if `rollbus set` raised that."""
    return RunMode("replay", plan.last_step, plan)


def read_replay_plan(run_dir: RunDir) -> ReplayPlan | None:
    """Read a replay's plan, or return None if the directory is not a replay's."""
    try:
        return msgspec.json.decode(run_dir.replay_plan.read_bytes(), type=ReplayPlan)
    except FileNotFoundError:
        return None
    except msgspec.DecodeError as error:
        raise RecordingError(f"{run_dir.replay_plan} is damaged: {error}") from None
