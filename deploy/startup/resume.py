"""Checking that a run directory can be resumed with a config, and writing that config to it."""

import asyncio
import json
from contextlib import suppress
from dataclasses import replace

from bus.connection import connect
from bus.recording.config_history import keep_outgoing_config
from bus.recording.reader import Recording
from bus.streams import delete_streams
from deploy.console.display import say
from deploy.startup.changes import Change, Kind, find_changes
from deploy.startup.earlier_shape import earlier_shape
from deploy.startup.identity import Identity, describe_model, read_identity, stored_settings, write_identity
from schemas.config.bus import BusConfig
from schemas.config.loading import dump_config
from schemas.config.run import RunConfig
from schemas.errors import BusError, RunError
from schemas.events import RunConfigured, label_step
from schemas.runtime.files import write_durably
from schemas.runtime.run_dir import RunDir

_FIXED_IN_A_FORK = "model.name", "inference.return_routed_experts"


class ResumeRefused(RunError):
    def __init__(self, run_dir: RunDir, changes: list[Change]) -> None:
        listed = "; and another ".join(map(str, changes))
        can_fork = all(change.kind is Kind.RECORDING and change.key not in _FIXED_IN_A_FORK for change in changes)
        fork = "; `rollbus fork` goes on from any step with such a change" if can_fork else ""
        super().__init__(
            f"cannot resume {run_dir.path} with another {listed}. Change it back, or choose another --out{fork}"
        )
        self.changes = changes


def changes_since_start(run_dir: RunDir, identity: Identity) -> list[Change]:
    """Compare `identity` with that of the run in `run_dir`, as far as that run's files tell it."""
    if not run_dir.recording.exists():
        return []
    stored = read_identity(run_dir)
    if not stored.settings:
        say(f"warning: {run_dir.identity} is missing, so the model, the seed and the tasks are taken to be the run's")
        stored = Identity({key: value for key, value in identity.settings.items() if not key.startswith("trainer.")})
    if "trainer.lora" not in stored.settings:
        stored = replace(stored, settings=stored.settings | earlier_shape(run_dir))
    return find_changes(stored, identity)


def check_identity(run_dir: RunDir, identity: Identity) -> None:
    """Raise `ResumeRefused` if the run cannot go on with `identity`."""
    changes = changes_since_start(run_dir, identity)
    refused = [
        change
        for change in changes
        if change.kind is Kind.RECORDING or (change.kind is Kind.CHECKPOINT and _has_trained_weights(run_dir))
    ]
    if refused:
        raise ResumeRefused(run_dir, refused)
    for change in changes:
        if change.kind is Kind.EVALUATION:
            say(f"warning: later evaluations cannot be compared with the earlier ones, because of another {change}")


def check_same_model(run_dir: RunDir, model_fingerprint: str) -> None:
    """Check that a replay has the recorded model. Its tasks and its temperature need not match."""
    was, now = stored_settings(run_dir).get("model.name"), describe_model(model_fingerprint)
    if was and was != now and run_dir.recording.exists():
        raise ResumeRefused(run_dir, [Change("model.name", was, now)])


def adopt(run_dir: RunDir, config: RunConfig, identity: Identity | None) -> None:
    """Create the directory if needed, and write `config` and `identity` to it. Without one, the stored identity stays."""
    run_dir.create()
    run_dir.before_submit.unlink(missing_ok=True)  # A job that never started has left it.
    if run_dir.recording.exists() and run_dir.config.exists():
        keep_outgoing_config(run_dir, config, Recording(run_dir))
    if identity:  # Before the config: an old identity lacks LoRA's shape, which is then read from the old config.
        write_identity(run_dir, identity)
    write_durably(run_dir.config, dump_config(config).encode())


def pin_for_services(run_dir: RunDir, config: RunConfig, configured: RunConfigured) -> None:
    """Write down what this launch runs, so that a service which restarts takes no later edit for it."""
    write_durably(run_dir.launched_config, dump_config(config).encode())
    write_durably(run_dir.launched_code, json.dumps(configured.code).encode())


def release_bus(bus: BusConfig, run_dir: RunDir) -> None:
    """Delete the run's streams, if they are on the user's own server.

    After a run, this frees their storage. Before a run, it forces a refill, which checks that no payload was lost.
    """

    async def delete() -> None:
        async with connect(bus) as connection:
            await delete_streams(connection, run_dir.namespace)

    if bus.url:
        with suppress(BusError):
            asyncio.run(delete())


def _has_trained_weights(run_dir: RunDir) -> bool:
    """Until it has, a run may still turn to LoRA, as one does whose first step ran out of memory."""
    recording = Recording(run_dir)
    return recording.checkpoint_step() > 0 or any(map(label_step, recording.labels()))
