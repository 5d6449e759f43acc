"""The periods between a history's forks. A task's index keeps its meaning within one, as a resume refuses other tasks."""

from dataclasses import dataclass

from bus.recording.config_history import ConfigHistory
from bus.recording.reader import Recording
from bus.recording.segments import BEGINNING
from schemas.config.loading import load_config
from schemas.config.rollouts import EnvConfig
from schemas.config.run import RunConfig
from schemas.events import Rewound, RunConfigured


@dataclass(frozen=True)
class Period:
    config: RunConfig
    """The last that it had."""
    fork: Rewound | None
    """The fork that began it."""
    position: int

    @property
    def first_group(self) -> int:
        return self.fork.first_group if self.fork else 0

    @property
    def after_step(self) -> int:
        return self.fork.step if self.fork else 0


def find_periods(recording: Recording) -> list[Period]:
    """List the periods in order. The last has `config.toml`, in which a user corrects the paths of inputs that move."""
    periods: list[Period] = []
    fork, position = None, BEGINNING
    for mark in recording.index.marks(Rewound.topic):
        if (rewound := recording.event(mark, Rewound)).parent:
            periods.append(Period(_config_before(recording, mark.position, rewound.step), fork, position))
            fork, position = rewound, mark.position
    return [*periods, Period(load_config(recording.run_dir.config), fork, position)]


def section_of(config: RunConfig, key: str) -> EnvConfig | None:
    """Look up `env.NAME` or `eval.env.NAME`."""
    sections = config.eval.env if key.startswith("eval.") else config.env
    return sections.get(key.rpartition(".")[2])


def _config_before(recording: Recording, position: int, step: int) -> RunConfig:
    configs = ConfigHistory(recording)
    earlier = [mark for mark in recording.index.marks(RunConfigured.topic) if mark.position < position]
    # Format 1 has no config among its events.
    return configs.load(recording.event(earlier[-1], RunConfigured) if earlier else configs.recorded(max(step, 1)))
