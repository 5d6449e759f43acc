"""An engine that has joined and gives bad replies is taken off the roster, and does not end the run."""

from bus.ledger import Ledger
from consumers.packer.faulty_engines import FaultyEngines
from consumers.packer.service import pack
from schemas.events import EnginesReported, EngineState, GroupDropped, GroupsOpened, RosterChanged
from schemas.events.roster import JoinedEngine
from schemas.runtime.tasks import background
from tests.groups import fake_group, model, publish_groups
from tests.waiting import eventually

NAMES = "engine-0", "joined-1-0", "joined-1-1"
ENGINES = EnginesReported(engines=[EngineState(name, "0-00000000", joined="joined" in name) for name in NAMES])
ROSTER = RosterChanged(engines=[JoinedEngine(name=name, url=f"http://{name}:1") for name in NAMES[1:]])


def bad_reply(group, engine):
    detail = f"{engine}: the engine sampled a token whose logprob is not finite"
    return GroupDropped(group=group, env="e", task=0, reason="bad_reply", detail=detail, engines=list(NAMES))


async def test_a_joined_engine_that_spoils_every_group_leaves_and_the_run_goes_on(joined):
    settings = "packer.groups_per_step=1", "rollouts.drop_window=20"
    async with joined(*settings) as service, background(pack(service, service.config)):
        for event in model(), ENGINES, ROSTER, GroupsOpened(worker="w", groups=list(range(40))):
            await service.log.publish(event)
        for group in range(40):
            await service.log.publish(bad_reply(group, "joined-1-1"))
        await publish_groups(service, [fake_group(40)])
        await eventually(lambda: service.ledger.totals.step == 1 and service.ledger.roster.departures)

    assert service.ledger.roster.engines == ROSTER.engines[:1]
    assert "logprob is not finite" in service.ledger.roster.departures[0].reason


def test_bad_replies_that_the_runs_own_engines_give_too_are_no_fault_of_a_joined_one():
    ledger = Ledger()
    for sequence, event in enumerate([ENGINES, ROSTER], start=1):
        ledger.apply(sequence, event.subject, event)
    faulty = FaultyEngines(ledger)

    for group in range(300):
        faulty.note(bad_reply(group, NAMES[group % 3]))

    assert faulty.roster_without_one() is None
