"""`rollbus set`: against a real broker, recorder and packer, and then in a whole run."""

import asyncio
import re
from collections import Counter
from contextlib import asynccontextmanager
from pathlib import Path

import pytest
from click.testing import CliRunner

from bus.ledger import Ledger
from bus.recording.history import History
from bus.recording.reader import Recording
from bus.service import join
from consumers.packer.service import pack
from consumers.recorder.service import record
from deploy.control.steerable import checked_values
from deploy.control.steering import SteeringTimeout, set_settings
from deploy.startup.replay import prepare_replay
from schemas.config.loading import dump_config, load_config
from schemas.config.run import demo_config_path
from schemas.errors import ConfigError, RunError
from schemas.events import GroupFinished, SettingsChanged, StepCommitted
from schemas.runtime.entrypoint import service_command
from schemas.runtime.heartbeat import Heartbeat
from schemas.runtime.live import note_loop_follows_settings, read_heartbeats
from schemas.runtime.mode import resolve_mode
from schemas.runtime.run_dir import RunDir
from schemas.runtime.tasks import background
from tests.deploy.launching import alive, assert_whole, recorded, rollbus
from tests.waiting import eventually, wait_until


def demo(*overrides):
    return load_config(demo_config_path(), overrides)


@pytest.mark.parametrize(
    ("assignments", "message"),
    [
        (["seed=3"], "resume it with --set seed=..., or go on from any step with `rollbus fork`"),
        (["trainer.loss={kl_coef=0}"], "trainer.loss cannot change in a live run"),
        (["max_step=3"], "did you mean max_steps?"),
        (["trainer.lr=-1"], "trainer.lr = -1: Input should be greater than 0"),
        (["trainer.lr"], "expected KEY=VALUE"),
        (["trainer.lr=1", "trainer.lr=2"], "trainer.lr is given twice"),
        ([f"max_steps={2**63}"], "max_steps"),
        (["eval.every=2"], "eval has no tasks"),
        (["env.other.weight=2"], "no such environment; it trains on reverse"),
        (["trainer.loss.args.new=2"], "only a number that the config has"),
        (["trainer.loss.kl_coef=0.1"], "score_reference = true"),
        (["trainer.loss.distill_coef=1"], "needs a teacher"),
    ],
)
def test_what_a_live_run_cannot_follow_is_refused_with_the_remedy(run_dir, assignments, message):
    with pytest.raises(ConfigError, match=re.escape(message)):
        checked_values(demo(), run_dir, assignments)


def test_the_kl_can_be_turned_on_where_the_reference_is_kept(run_dir):
    config = demo("trainer.loss.score_reference=true")

    assert checked_values(config, run_dir, ["trainer.loss.kl_coef=0.1"]) == {"trainer.loss.kl_coef": 0.1}


def test_a_users_loop_gets_a_new_rate_only_once_it_reads_the_steps_config(run_dir):
    config = demo("trainer.loop=mine:train")
    note_loop_follows_settings(run_dir, "another:train")

    assert checked_values(config, run_dir, ["max_steps=7"]) == {"max_steps": 7}
    with pytest.raises(ConfigError, match=r"has not read session\.step_config"):
        checked_values(config, run_dir, ["trainer.lr=0.5"])
    note_loop_follows_settings(run_dir, "mine:train")
    assert checked_values(config, run_dir, ["trainer.lr=0.5"]) == {"trainer.lr": 0.5}


@pytest.fixture
def live(make_config, run_dir):
    """`async with live() as (service, config)`: a run that has a recorder, and a service that could be its packer."""

    @asynccontextmanager
    async def live():
        config = make_config()
        mode, heartbeat = resolve_mode(run_dir, config.max_steps), Heartbeat("test", None, run_dir)
        joining = join(Ledger(), config.bus, run_dir, mode, heartbeat, startup_timeout_s=60)
        async with background(record(config, run_dir, None)), joining as service:
            await eventually(lambda: read_heartbeats(run_dir))
            yield service, config

    return live


async def test_commands_at_the_same_time_are_all_recorded_when_they_return(live, run_dir):
    async def set_and_read(assignment):
        lines = await set_settings(run_dir, [assignment], 5, 60)
        return lines[0], [change.key for change in Recording(run_dir).control().settings.changes]

    async with live() as (service, config), background(pack(service, config)):
        results = await asyncio.gather(*map(set_and_read, ["trainer.lr=0.5", "checkpoint.every=3", "max_steps=9"]))
        with pytest.raises(ConfigError, match="the run ends at 9"):
            await set_settings(run_dir, ["trainer.lr=1"], 10, 60)

    assert [line for line, _ in results] == [
        "trainer.lr = 0.5 from step 5 (was 0.002)",
        "checkpoint.every = 3 from step 5 (was 50)",
        "max_steps = 9 from step 5 (was 180)",
    ]
    assert all(line.split()[0] in keys for line, keys in results)
    assert len(rollbus("set", run_dir.path).splitlines()) == 3


async def test_a_request_that_no_packer_answers_is_withdrawn(live, run_dir):
    async with live() as (service, _):
        with pytest.raises(SteeringTimeout, match="nothing has changed"):
            await set_settings(run_dir, ["trainer.lr=0.5"], None, 0.5)
        await service.reach(await service.log.streams.last_sequence())

    assert service.ledger.settings in (None, SettingsChanged(changes=[]))


async def test_a_command_that_waits_ends_with_the_run(live, run_dir):
    async with live() as (service, _):
        command = asyncio.create_task(set_settings(run_dir, ["trainer.lr=0.5"], None, 600))
        await service.until(lambda: service.ledger.settings)

    with pytest.raises(RunError, match="the run stopped before it made the change"):
        await asyncio.wait_for(command, 60)


def test_a_service_reads_the_config_that_its_launcher_adopted_for_as_long_as_that_lives(run_dir, monkeypatch):
    for name in "escape_logs", "obey_parents_sigterm", "tune_gc", "raise_limits":  # They would change pytest's process.
        monkeypatch.setattr(f"schemas.runtime.entrypoint.{name}", lambda: None)
    service = service_command(lambda config, run_dir: print(config.trainer.lr))
    run_dir.live.mkdir(exist_ok=True)
    run_dir.launched_config.write_text(dump_config(demo("trainer.lr=0.25")))
    run_dir.config.write_text(dump_config(demo("trainer.lr=0.5")))

    def rate(*config):
        return float(CliRunner().invoke(service, [*map(str, config), "--out", str(run_dir.path)]).output)

    with run_dir.exclusive("launcher"):
        assert (rate(run_dir.config), rate(), rate(demo_config_path())) == (0.25, 0.25, 0.002)
    assert rate(run_dir.config) == 0.5


@pytest.mark.runs
def test_a_run_that_was_set_killed_and_resumed_replays_to_the_same_losses(launch, tmp_path):
    (gates := tmp_path / "gates").mkdir()
    settings = [
        *("max_steps=8", "packer.groups_per_step=8", "inference.deployment.engines_per_node=1", "checkpoint.keep=9"),
        *("trainer.warmup_steps=0", "trainer.loss.entropy_bonus=0", "env.other.type=reverse_digits"),
        *("env.reverse.holdout=2", f"trainer.loss.type={Path(__file__).with_name('gated_loss.py')}:loss"),
        f"trainer.loss.args={{gates='{gates}', gate=1}}",
    ]
    killed = launch(*settings).wait_until_up()
    killed.wait_until(RunDir(killed.out).recording.exists, "the recording")

    said = rollbus("set", killed.out, "max_steps=14", "checkpoint.every=4", "eval.every=6", "--from", 4)
    said += rollbus("set", killed.out, "env.other.weight=7", "--from", 6)
    said += rollbus("set", killed.out, "trainer.loss.args.gate=2", "--from", 11)
    first = int(re.search(r"from step (\d+)", rollbus("set", killed.out, "trainer.lr=0.004"))[1])
    said += rollbus("set", killed.out, "trainer.loss.entropy_bonus=2", "--from", 10)
    with RunDir(killed.out).config.open("a") as config:
        config.write("this is no TOML")
    (gates / "1").touch()
    killed.wait_until(lambda: len(killed.metrics) == 10 and "has been edited" in killed.output, "step 10")
    killed.wait_until(lambda: Recording(RunDir(killed.out)).checkpoint_step() == 8, "the checkpoint")
    killed.wait_until(lambda: "rollbus set: max_steps = 14 from step 4" in rollbus("status", killed.out), "the status")
    processes = killed.descendants()
    killed.process.kill()
    wait_until(lambda: not any(map(alive, processes)))
    assert "resume it with --set" in rollbus("set", killed.out, "trainer.lr=1", code=2)
    RunDir(killed.out).config.write_text(RunDir(killed.out).config.read_text().removesuffix("this is no TOML"))
    (gates / "2").touch()

    run = launch(*settings)
    assert run.wait() == 0, run.output
    replay = launch(command=("replay", run.out), out="replay")
    assert replay.wait() == 0, replay.output

    assert "env.other.weight = 7.0 from step 6 (was 1.0)" in said
    assert killed.output.count("has been edited") == 1
    assert_whole(run, 14)
    for name in "loss", "grad_norm", "lr":
        assert [line[name] for line in replay.metrics] == pytest.approx([line[name] for line in run.metrics], abs=1e-6)
    for line in run.metrics:
        step = line["step"]
        peak, length = 0.004 if step >= first else 0.002, 14 if step >= 4 else 8
        assert line["lr"] == pytest.approx(peak * (1 - 0.75 * (step - 1) / length))
        assert (line["loss"] < -line["entropy"]) == (step >= 10)  # Only the bonus can take it so low.
    envs = [event.env for event in sorted(recorded(run, GroupFinished), key=lambda event: event.group)]
    assert (Counter(envs[:40])["other"], Counter(envs[64:96])["other"]) == (20, 28)
    assert [manifest.step for manifest in recorded(run, StepCommitted)] == list(range(1, 15))
    assert list(RunDir(run.out).saved_checkpoints()) == [4, 8, 12, 14]
    assert sorted(path.name[-2:] for path in (run.out / "evaluations").iterdir()) == ["00", "06", "12", "14"]
    assert not RunDir(run.out).launched_config.exists()

    history = History(RunDir(run.out))
    asked = ["trainer.lr=0.002", "trainer.loss.entropy_bonus=0"]  # What the config always had.
    unsteered = prepare_replay(
        history, history.config, range(1, 15), tmp_path / "as if", portable=False, overrides=asked
    )
    left_out = {each.key for each in history.step(14).settings} - {
        each.key for each in History(unsteered).step(14).settings
    }
    assert left_out == {"trainer.lr", "trainer.loss.entropy_bonus"}
