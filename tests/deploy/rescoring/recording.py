"""Recordings made by the real worker's and packer's code, with an engine whose replies a test writes, and no trainer."""

import asyncio
import json
import shutil
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from itertools import count

from bus.connection import connect
from bus.ledger import Ledger
from bus.payloads import PayloadStore
from bus.recording.reader import Recording
from bus.recording.rewind import plan_rewind, write_rewind
from bus.recording.segments import Record
from bus.recording.writer import RecordingWriter
from bus.streams import create_streams
from consumers.packer.advantages import load_advantage
from consumers.packer.checks import check_shape, score
from deploy.startup.rewinding import configured_event
from producers.envs.mixture import load_mixture
from producers.rollouts.attempt import Attempt
from producers.rollouts.deadlines import Deadlines
from producers.rollouts.groups import GroupRunner
from producers.rollouts.task_guard import TaskGuard
from producers.rollouts.template import Template
from router.generate import GenerateClient
from schemas import events
from schemas.config.loading import dump_config, load_config
from schemas.runtime.bad_tasks import BadTasks
from schemas.runtime.run_dir import RunDir
from tests.consumers.packer.deciding import decide
from tests.deploy.launching import rollbus
from tests.producers.rollouts.scripted_engine import EOS, at_once, serving

GROUPS, SIZE = 2, 4
"""In each step, and in each group."""
_CONFIG = f"""
model.name = "rollbus:tiny-moe"
sampling.max_tokens = 3
rollouts = {{ group_size = {SIZE}, reward_processes = 1 }}
packer = {{ groups_per_step = {GROUPS}, max_policy_lag = 100 }}
inference = {{ max_num_seqs = 1, max_model_len = 4000 }}
"""


def digits():
    """An engine's script for the tiny model: the replies 0, 1, 2 and 3 in turn, so that each group has all four."""
    numbers = count()
    return lambda _prompt, _template: [{"tokens": [next(numbers) % SIZE, EOS]}]


def write_tasks(path, prompts, answer=lambda prompt: str(int(prompt) % SIZE)):
    path.write_text("".join(json.dumps({"prompt": each, "answer": answer(each)}) + "\n" for each in prompts))


class Run:
    """`script(prompt, template)` returns the engine's responses for one turn: several, if it aborts between them."""

    def __init__(self, directory, broker):
        self.directory, self.out, self._broker = directory, directory / "run", broker
        self._run_dir = RunDir(self.out)
        self._run_dir.create()
        (directory / "config.toml").write_text(_CONFIG)
        write_tasks(directory / "tasks.jsonl", [f"{number:03}" for number in range(40)])
        self.results = {}
        """By step, the results that were recorded while it was filled."""

    def train(self, last_step, *overrides, script=None):
        """Start or resume the run with these settings."""
        settings = [f"bus.url={self._broker.url}", "bus.spill_bytes=0", *overrides]
        config = load_config(self.directory / "config.toml", settings)
        self._run_dir.config.write_text(dump_config(config))
        asyncio.run(self._train(config, last_step, script or digits()))
        return self

    def go_back(self, step, changes=(), changed_envs=()):
        recording = Recording(self._run_dir)
        weights = {name: env.weight for name, env in load_config(self._run_dir.config).env.items()}
        rewind = plan_rewind(recording, step, configured_weights=weights, weights=None)
        write_rewind(recording, rewind, rewind.announce(changes, changed_envs=changed_envs))

    def delete_payloads(self):
        shutil.rmtree(self._run_dir.payloads)

    def report(self, *overrides, options=()):
        return json.loads(rollbus("rescore", self.out, "--json", *options, *(f"--set={each}" for each in overrides)))

    def refusal(self, *overrides, options=()):
        return rollbus("rescore", self.out, *options, *(f"--set={each}" for each in overrides), code=2)

    async def _train(self, config, last_step, script):
        recording = Recording(self._run_dir)
        ledger = recording.ledger() if recording.segments.last() else Ledger()
        writer = RecordingWriter(recording).begin_segment("", 0)

        def record(event):
            ledger.apply(ledger.sequence + 1, event.subject, event)
            writer.append([Record(0.0, event)])

        async with AsyncExitStack() as stack:
            runner = await self._runner(config, script, stack)
            if ledger.task_order:
                runner.mixture.follow(ledger.task_order)
            record(configured_event(config))
            record(runner.model)
            advantage, verdicts = load_advantage(config.packer.advantage), {}
            while (step := ledger.totals.step + 1) <= last_step:
                record(events.GroupsOpened(worker="worker", groups=[group := ledger.opened]))
                record(result := await runner.roll_out(group, Attempt()))
                self.results.setdefault(step, []).append(result)
                if isinstance(result, events.GroupFinished):
                    verdicts[group] = check_shape(result, None, config.packer, 0) or score(result, advantage)
                if decision := decide(ledger, verdicts, config.packer, max_steps=last_step, data_ranks=1):
                    record(decision)
                    verdicts = {group: each for group, each in verdicts.items() if group in ledger.finished}
                if isinstance(decision, events.StepCommitted):
                    record(events.StepTrained(step=step, metrics={}))
        writer.sync()

    async def _runner(self, config, script, stack):
        template = Template(config.model, config.sampling.chat_template_args, config.sampling.reply_format)
        engine, rest = await stack.enter_async_context(serving()), {}

        def respond(body):
            prompt = tuple(body["token_ids"])
            first, *later = rest[prompt].pop() if rest.get(prompt) else script(template.decode(prompt), template)
            if later:
                rest.setdefault((*prompt, *first["tokens"]), []).append(later)
            return first | {"logprobs": {"content": [{"logprob": -1}] * len(first["tokens"])}}

        engine.layout, engine.default = None, respond
        mixture = load_mixture(config.env, {}, config.rollouts, config.seed)
        for env in mixture.envs.values():
            if isinstance(env, AbstractAsyncContextManager):
                await stack.enter_async_context(env)
        streams = await create_streams(await stack.enter_async_context(connect(config.bus)), self._run_dir.namespace)
        vocab_size = template.backend_tokenizer.get_vocab_size()
        return GroupRunner(
            config.rollouts,
            config.sampling,
            config.inference,
            events.ModelAnnounced(layout=None, vocab_size=vocab_size, max_positions=None),
            mixture,
            template,
            await stack.enter_async_context(GenerateClient(engine.url, None, at_once)),
            Deadlines(paused=False),
            TaskGuard(BadTasks(self._run_dir), None),
            PayloadStore(streams, self._run_dir),
        )
