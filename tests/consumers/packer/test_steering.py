"""Packers answer requests for other settings, and their manifests have a change from exactly the step that they name."""

import itertools

import pytest
from msgspec.structs import replace

from bus.ledger import Ledger
from consumers.packer.service import pack
from consumers.packer.steering import answered, retire
from schemas.config.loading import load_config
from schemas.config.run import demo_config_path
from schemas.config.steering import config_at, last_step_of
from schemas.events import (
    Batching,
    EnginesReported,
    EngineState,
    SettingChange,
    SettingsChanged,
    StepCommitted,
    StepTrained,
    Totals,
)
from schemas.events.steering import SettingsRequest
from schemas.runtime.tasks import background
from tests.groups import fake_group, model, publish_groups
from tests.waiting import eventually

SMALL = "packer.groups_per_step=1", "packer.max_policy_lag=1000"


def demo(*overrides):
    return load_config(demo_config_path(), ["max_steps=20", "env.other.type=reverse_digits", *overrides])


def answer(values, step=None, *, earlier=(), committed=4):
    """The settings after a request, in a run whose engines serve the step before `committed`."""
    ledger, request = Ledger(), SettingsRequest(id="a", values=values, step=step)
    ledger.totals, ledger.settings = Totals(step=committed), SettingsChanged(changes=list(earlier), request=request)
    ledger.apply(1, "", EnginesReported(engines=[EngineState("engine", f"{committed - 1}-00000000")]))
    return answered(ledger.settings, ledger, demo("packer.max_policy_lag=2"))


async def ask(service, values):
    """Make a request, and return the changes that it made."""
    request = SettingsRequest(id=str(values), values=values)
    await service.propose(replace(service.ledger.settings or SettingsChanged(changes=[]), request=request))
    await service.until(lambda: not service.ledger.settings.request)
    return service.ledger.settings.answers[-1].made


def test_a_rate_changes_from_the_next_step_and_a_weight_from_the_first_that_can_have_no_group_yet():
    settings = answer({"trainer.lr": 0.5, "env.other.weight": 2.0})

    assert [(change.key, change.step) for change in settings.changes] == [("trainer.lr", 5), ("env.other.weight", 7)]
    assert [config_at(demo(), settings, step).trainer.lr for step in (4, 5)] == [0.002, 0.5]
    assert settings.request is None


@pytest.mark.parametrize(
    ("values", "step", "committed", "refusal"),
    [
        ({"trainer.lr": 0.5}, 4, 4, "from step 5 at the earliest"),
        ({"trainer.lr": 0.5, "env.other.weight": 2.0}, 6, 4, "from step 7 at the earliest"),
        ({"trainer.lr": 0.5}, 21, 4, "the run ends at 20"),
        ({"max_steps": 4}, None, 4, "must be at least that"),
        ({"max_steps": 30}, None, 20, "the run is ending"),
        ({"env.other.weight": 1e6}, None, 4, "would never run"),
    ],
)
def test_a_refused_request_changes_nothing(values, step, committed, refusal):
    settings = answer(values, step, committed=committed)

    assert refusal in settings.answers[-1].refusal
    assert (settings.changes, settings.request) == ([], None)


def test_a_change_cancels_those_of_its_key_that_would_come_later():
    settings = answer({"trainer.lr": 0.1}, 6)
    settings = answer({"trainer.lr": 0.2, "max_steps": 30}, 10, earlier=settings.changes)
    settings = answer({"trainer.lr": 0.3}, 8, earlier=settings.changes)

    assert [config_at(demo(), settings, step).trainer.lr for step in (5, 6, 8, 10)] == [0.002, 0.1, 0.3, 0.3]
    assert [change.value for change in settings.answers[-1].cancelled] == [0.2]
    assert last_step_of(demo(), settings) == 30


def test_a_resume_that_overrides_a_change_ends_it_for_good_and_keeps_its_history():
    settings = answer({"trainer.lr": 0.5, "max_steps": 30, "checkpoint.every": 3})
    settings = answer({"trainer.lr": 0.6}, 15, earlier=settings.changes)
    resumed = demo("trainer.lr=0.25", "max_steps=25")

    assert (config_at(resumed, settings, 11).trainer.lr, last_step_of(resumed, settings)) == (0.25, 25)
    settings = retire(settings, resumed, 10)
    assert [config_at(demo(), settings, step).trainer.lr for step in (10, 11, 15)] == [0.5, 0.002, 0.002]
    assert (last_step_of(demo(), settings), config_at(demo(), settings, 11).checkpoint.every) == (20, 3)


async def test_a_packer_ends_an_overridden_change_once_a_step_is_trained(joined):
    change = SettingChange(step=2, key="trainer.lr", value=0.5, configured=0.002)
    async with joined("trainer.lr=0.25") as service, background(pack(service, service.config)):
        await service.reach(await service.log.publish(SettingsChanged(changes=[change])))
        await service.log.publish(StepTrained(step=9, metrics={}))
        await eventually(lambda: service.ledger.settings.changes == [replace(change, last_step=8)])


async def test_the_named_step_is_the_first_with_the_change_however_packers_race(joined):
    async def keep_sampling(worker):
        for first in itertools.count(0, 4):
            await publish_groups(worker, [fake_group(number) for number in range(first, first + 4)])
            await worker.until(lambda: len(worker.ledger.finished) < 8)

    manifests, made, settings = [], [], (*SMALL, "max_steps=100000")
    async with joined() as user, joined(*settings) as first, joined(*settings) as second:
        user.observers.append(lambda entry: isinstance(entry.event, StepCommitted) and manifests.append(entry.event))
        await user.log.publish(model())
        async with background(pack(first, first.config), pack(second, second.config), keep_sampling(user)):
            for rate in range(1, 41):
                made.extend(await ask(user, {"trainer.lr": float(rate)}))
                await user.until(lambda: user.ledger.totals.step >= made[-1].step)

    assert len(made) == 40
    for manifest in manifests:
        assert manifest.settings == [change for change in made if change.step <= manifest.step][-1:]


async def test_a_manifest_that_a_slow_packer_made_before_the_request_cannot_land_after_the_answer(joined):
    async with joined(*SMALL) as service, background(pack(service, service.config)):
        await service.log.publish(model())
        await publish_groups(service, [fake_group(0)])
        await eventually(lambda: 1 in service.ledger.steps)
        chain, first = service.ledger.last[StepCommitted.topic], service.ledger.steps[1].manifest

        (change,) = await ask(service, {"trainer.lr": 0.5})

        assert change.step == 2
        assert await service.log.publish_after(replace(first, totals=replace(first.totals, step=2)), chain) is None


async def test_samples_without_an_advantage_are_run_once_a_term_gives_them_a_gradient(joined):
    def without_signal(number):
        return fake_group(number, rewards=[1.0] * 4)

    async with joined(*SMALL) as service, background(pack(service, service.config)):
        await service.log.publish(replace(model(), batching=Batching(skips_zero_advantages=True)))
        await publish_groups(service, [without_signal(0)])
        await eventually(lambda: service.ledger.built)
        await ask(service, {"trainer.loss.entropy_bonus": 0.5})
        await publish_groups(service, [without_signal(1)])
        await eventually(lambda: len(service.ledger.built) == 2)

    plans = [service.ledger.steps[step].manifest.plan for step in (1, 2)]
    assert [sum(map(len, plan.ranks[0])) for plan in plans] == [1, 4]
    assert [built.metrics.get("skipped_samples") for built in service.ledger.built.values()] == [0.75, None]
