"""The configs with which a fork trains its parent's steps again, and why the result may not be the parent's."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from bus.recording.config_history import ConfigHistory, train_alike
from bus.recording.reader import Recording
from bus.recording.segments import FORMAT, segment_and_offset
from deploy.console.wording import counted, step_range
from deploy.startup.code_checksums import code_checksums
from schemas.config.bus import RecordingConfig
from schemas.config.keep_models import KeepModelsConfig
from schemas.config.monitor import MonitorConfig
from schemas.config.moved_files import after_any_move
from schemas.config.run import RunConfig
from schemas.events import RunConfigured

_ROUNDING = "ranks", "replicas", "expert_parallel", "context_parallel", "attention", "experts", "compile"
_MEMORY = "activation_checkpointing", "recompute_attention", "offload_optimizer"
"""These and `_ROUNDING` are the trainer's settings that suit it to its hardware, which is now the fork's."""
_TRAINERS_CODE = "trainer.loss.type", "trainer.loop"


@dataclass(frozen=True)
class PlannedReplay:
    steps: range
    config: RunConfig
    doubts: tuple[str, ...]
    """Why it may not give the parent's weights, bit for bit."""


def plan_replays(recording: Recording, steps: range, fork: RunConfig) -> list[PlannedReplay]:
    """Plan a replay for each stretch of `steps` that was trained with the same settings."""
    configs = ConfigHistory(recording)
    replays: list[PlannedReplay] = []
    for stretch, source in configs.stretches(steps):
        recorded = configs.load(source)
        config = _replay_config(recorded, fork)
        code = source.code if isinstance(source, RunConfigured) else {}
        replay = PlannedReplay(stretch, config, tuple(_doubts(recorded, code, config)))
        # A manifest's changes by `rollbus set` hold only under the values that they replaced, `max_steps` among them.
        if replays and train_alike(replays[-1].config, config) and replays[-1].config.max_steps == config.max_steps:
            earlier = replays.pop()
            replay = replace(replay, steps=range(earlier.steps[0], stretch.stop), doubts=earlier.doubts + replay.doubts)
        replays.append(replay)
    return replays


def cost_lines(recording: Recording, replays: list[PlannedReplay], *, on_gpus: bool) -> Iterator[str]:
    """Say how many steps are trained again, and when the result cannot be exact."""
    first, last = replays[0].steps[0], replays[-1].steps[-1]
    count = counted(last - first + 1, "step")
    start = f"the checkpoint of step {first - 1}" if first > 1 else "the model that the run began with"
    parts = f", in {len(replays)} replays, since the settings changed on the way" if len(replays) > 1 else ""
    yield f"{count} must be trained again on the recorded rollouts: {step_range(first, last)}, from {start}{parts}"
    doubts = [doubt for replay in replays for doubt in replay.doubts]
    if recording.segments.header(segment_and_offset(recording.manifests()[first].position)[0]).format < FORMAT:
        doubts.append("an earlier release of rollbus trained them, and may have rounded differently")
    if on_gpus:
        doubts.append("a GPU's kernels need not add in the same order twice")
    for doubt in dict.fromkeys(doubts):
        yield f"warning: the result may not be exact: {doubt}"
    if not doubts:
        yield "with the CPU and the packages that first trained them, the result is exact"


def _replay_config(recorded: RunConfig, fork: RunConfig) -> RunConfig:
    """What decides an update is as it was `recorded`. Where and how that is computed is as in the `fork`."""
    then, now = recorded.trainer, fork.trainer
    trainer = {key: getattr(now, key) for key in (*_ROUNDING, *_MEMORY)}
    trainer["loss"] = then.loss.model_copy(update={"type": after_any_move(then.loss.type, now.loss.type)})
    trainer["loop"] = after_any_move(then.loop, now.loop)
    packer = fork.packer.model_dump(include={"processes", "memory_bytes"})
    packer["advantage"] = after_any_move(recorded.packer.advantage, fork.packer.advantage)
    if not then.loop:  # Samples must be truncated where they were.
        packer["max_tokens"] = math.ceil(recorded.max_sample_tokens / now.context_parallel)
    return recorded.model_copy(
        update={
            "model": fork.model.model_copy(update={"dtype": recorded.model.dtype}),
            "trainer": then.model_copy(update=trainer),
            "packer": recorded.packer.model_copy(update=packer),
            "checkpoint": fork.checkpoint.model_copy(update={"keep": 1, "keep_every": None}),
            "bus": fork.bus,
            "supervisor": fork.supervisor,
            "slurm": fork.slurm.model_copy(update={"teacher_nodes": None}),
            "keep_models": KeepModelsConfig(),
            "monitor": MonitorConfig(),
            "recording": RecordingConfig(),
        }
    )


def _doubts(recorded: RunConfig, recorded_code: dict[str, str], config: RunConfig) -> Iterator[str]:
    for key in _ROUNDING:
        then, now = getattr(recorded.trainer, key), getattr(config.trainer, key)
        if then != now:
            yield f"trainer.{key} was {_shown(then)} and is now {_shown(now)}, which rounds differently"
    code = code_checksums(config)
    for key in _TRAINERS_CODE:
        if key in code and key not in recorded_code:
            yield f"the recording does not say whether the code of {key} has changed"
        elif key in code and code[key] != recorded_code[key]:
            yield f"the code of {key} has changed, and these steps are trained with it as it is now"


def _shown(value: object) -> str:
    return "unset" if value is None else str(value).lower()
