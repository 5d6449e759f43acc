"""The engine admin: control events in, admin calls out, and a report of what each engine serves."""

import asyncio
import shutil
import time
from contextlib import AsyncExitStack, nullcontext, suppress
from pathlib import Path

from bus.damage import report_damage
from bus.ledger import ControlLedger
from bus.service import Service
from consumers.engine_admin.client import AdminClient
from consumers.engine_admin.fleet import Fleet
from consumers.engine_admin.roster import JoinedEngines
from consumers.engine_admin.transfer import Transfer
from consumers.engine_admin.unit import Weights
from consumers.engine_admin.verifier import DamagedWeights
from router.endpoints import admin_credential, find_addresses
from schemas.config.model import ModelConfig
from schemas.config.run import RunConfig
from schemas.engine_joining import why_none_can_join
from schemas.errors import RunError
from schemas.events import EnginesReported, EngineState, is_label, label_step
from schemas.model.lora_serving import ADAPTER_DIRECTORY, serves_adapter
from schemas.runtime.tasks import background

_CHECK_INTERVAL_S = 1.0
_RELEASE_TIMEOUT_S = 1.0
_REPORT_GAP_PER_ENGINE_S = 0.001
"""Each report lists every engine, so the changes of a large fleet are gathered into fewer reports."""


async def administer(service: Service[ControlLedger], config: RunConfig) -> None:
    """Reconcile the engines with the log until cancelled, and report whenever their state changes."""
    run_dir = service.run_dir
    credential = admin_credential(config.inference, run_dir)
    addresses = find_addresses(config.inference, run_dir)
    async with AsyncExitStack() as stack:
        clients = [
            await stack.enter_async_context(AdminClient(address, credential, config.inference.admin_timeout_s))
            for address in addresses.engines
        ]
        transfer = None
        if config.inference.weight_transfer != "filesystem":
            transfer = Transfer(config.inference, clients, run_dir.weight_patches, run_dir.sender_packages)
            stack.push_async_callback(transfer.close)
        fleet = Fleet(clients, config.inference.pause_mode, transfer, group_size=config.inference.parallel.data)
        stack.push_async_callback(_prune_at_the_end, service, fleet)
        stack.push_async_callback(_release, service, clients)  # It runs first, since deleting may take long.
        timeout_s = config.supervisor.startup_timeout_s
        loops = [_follow_log(service, config, fleet), fleet.run(), _prune(service, fleet)]
        if not why_none_can_join(config.inference):
            loops.append(JoinedEngines(service, config, fleet, addresses).run())
        try:
            async with background(*loops):
                await _report(service, fleet, timeout_s)
        except DamagedWeights as damage:
            problem = f"{damage}; the trainer makes them again from its checkpoint"
            await report_damage(service, damage.directory, problem, timeout_s)


async def _release(service: Service[ControlLedger], clients: list[AdminClient]) -> None:
    """Let engines that outlive a finished run stay in the rotation without an admin."""
    if service.run_finished():
        with suppress(TimeoutError):
            async with asyncio.timeout(_RELEASE_TIMEOUT_S):
                await asyncio.gather(*(client.check_in("released") for client in clients), return_exceptions=True)


async def _follow_log(service: Service[ControlLedger], config: RunConfig, fleet: Fleet) -> None:
    adapters = serves_adapter(config)
    while True:
        fleet.want(_wanted_weights(service, config.model, adapters=adapters), paused=service.ledger.paused)
        await service.changed()


async def _report(service: Service[ControlLedger], fleet: Fleet, timeout_s: float) -> None:
    """Publish the engines' states whenever they change. Raises `RunError` if none is well for `timeout_s`."""
    reported: list[EngineState] = []
    served_at = time.monotonic()

    def has_changed() -> bool:
        return fleet.states() != reported

    while True:
        what = _awaited(service.ledger, reported)
        with service.heartbeat.waiting_for(what) if what else nullcontext():
            await fleet.changes.until(has_changed, _CHECK_INTERVAL_S)
        if has_changed():
            reported = fleet.states()
            await service.log.publish(EnginesReported(engines=reported))
            await asyncio.sleep(_REPORT_GAP_PER_ENGINE_S * len(reported))
        if not (reported and all(state.problem for state in reported)):
            served_at = time.monotonic()
        elif time.monotonic() - served_at > timeout_s:
            raise RunError(
                f"waited {timeout_s:g} s (supervisor.startup_timeout_s) for an engine: {reported[0].problem}"
            )


def _awaited(ledger: ControlLedger, states: list[EngineState]) -> str | None:
    if problem := next((state.problem for state in states if state.problem and not state.joined), None):
        return f"an engine: {problem}"
    return "the trainer's weights" if ledger.wanted is None or ledger.wanted.withdrawn else None


def _wanted_weights(service: Service[ControlLedger], model: ModelConfig, *, adapters: bool) -> Weights | None:
    wanted = service.ledger.wanted
    if wanted is None or wanted.withdrawn:
        return None
    if wanted.path is None:
        return Weights(wanted.label, model.directory, is_base=True)
    directory = service.run_dir.inside(wanted.path)
    # Weights that were published under another config may have no adapter.
    if adapters and (directory / ADAPTER_DIRECTORY).is_dir():
        return Weights(
            wanted.label, str(directory / ADAPTER_DIRECTORY), is_base=False, is_adapter=True, checksum=wanted.checksum
        )
    return Weights(wanted.label, str(directory), is_base=False, checksum=wanted.checksum)


async def _prune(service: Service[ControlLedger], fleet: Fleet) -> None:
    """Keep deleting the weights that are older than the wanted ones and that no engine serves or is loading.

    Only this process makes engines load weights, and a load that starts later is of the wanted ones.
    """
    pruned_for: tuple[int, set[str]] | None = None

    def has_changed() -> bool:
        return _weights_to_keep(service.ledger, fleet) != pruned_for

    while True:
        await fleet.changes.until(has_changed)
        if pruned_for := _weights_to_keep(service.ledger, fleet):
            await asyncio.to_thread(_delete_weights, service.run_dir.weights, *pruned_for)


async def _prune_at_the_end(service: Service[ControlLedger], fleet: Fleet) -> None:
    """The run's end cancels `_prune`, perhaps before it has seen the engines take the last weights."""
    if service.run_finished() and (to_keep := _weights_to_keep(service.ledger, fleet)):
        await asyncio.to_thread(_delete_weights, service.run_dir.weights, *to_keep)


def _weights_to_keep(ledger: ControlLedger, fleet: Fleet) -> tuple[int, set[str]] | None:
    """The step of the wanted weights and the labels in use, or None while either is unknown."""
    wanted = ledger.wanted
    return (wanted.step, fleet.labels_in_use()) if wanted and not wanted.withdrawn and fleet.states() else None


def _delete_weights(directory: Path, before_step: int, in_use: set[str]) -> None:
    for path in directory.glob("[0-9]*"):
        if is_label(path.name) and path.name not in in_use and label_step(path.name) < before_step:
            shutil.rmtree(path, ignore_errors=True)
