"""A run directory written event by event, with the tiny model's tokenizer, so that a test knows every answer."""

import json

import numpy as np
from msgspec.structs import replace

from bus.ledger import Ledger
from bus.payload_files import PayloadFiles
from bus.recording.evaluations import EvaluationWriter, TaskResult
from bus.recording.reader import Recording
from bus.recording.rewind import plan_rewind, write_rewind
from bus.recording.segments import Record
from bus.recording.writer import RecordingWriter
from consumers.packer.decisions import totals_after
from deploy.startup.identity import identify, write_identity
from producers.envs.mixture import load_mixture
from schemas import events as e
from schemas.config.loading import dump_shareable_config, load_config
from schemas.dropped_payload import DroppedGroup, Passage, encode_dropped
from schemas.group_payload import SampleArrays, encode_group
from schemas.payload import group_bucket
from schemas.runtime.run_dir import RunDir

VOCABULARY = "0123456789="
CONFIG = """
max_steps = 9
[model]
name = "rollbus:tiny-moe"
[env.sums]
tasks = "../tasks.jsonl"
"""
TASKS = [
    {
        "prompt": f"{number}{number}",
        "answer": str(2 * number),
        "extra_info": {"level": "hard" if number % 2 else "easy"},
    }
    for number in range(7)
]


def label(step):
    return f"{step}-0000abcd"


def sample(*stretches, weights=0):
    """A sample and its columns. Given and sampled texts alternate, and a sampled one may be a list of (text, step)."""
    text, spans = "", []
    for number, stretch in enumerate(stretches):
        for piece, step in stretch if isinstance(stretch, list) else [(stretch, weights)]:
            if number % 2:
                spans.append(e.Span(len(text), len(text) + len(piece), label(step)))
            text += piece
    tokens = np.array([VOCABULARY.index(character) for character in text], np.int32)
    return e.Sample(len(text), spans), {"tokens": tokens, "logprobs": np.zeros(len(text), np.float32)}


class WrittenRun:
    def __init__(self, folder, tasks=TASKS, config=CONFIG):
        self.dir, self.tasks_file = RunDir(folder / "run"), folder / "tasks.jsonl"
        self.path, self.files = self.dir.path, PayloadFiles(self.dir)
        self.dir.create()
        self.dir.config.write_text(config)
        self.write_tasks(tasks)
        self.config = self.write_identity()
        self.ledger = Ledger(holds_steps=False)
        self._writer = RecordingWriter(Recording(self.dir)).begin_segment("00000000", 0)
        self.add(e.RunConfigured(toml=dump_shareable_config(self.config)))

    def write_tasks(self, tasks):
        self.tasks_file.write_text("".join(json.dumps(task) + "\n" for task in tasks))

    def write_identity(self):
        config = load_config(self.dir.config)
        mixture = load_mixture(config.env, config.eval.env, config.rollouts, config.seed)
        write_identity(self.dir, identify(config, mixture, config.model.name, {}))
        return config

    def add(self, *events):
        for event in events:
            self.ledger.apply(self.ledger.sequence + 1, event.subject, event)
            self._writer.append([Record(1.8e9 + self.ledger.sequence, event, self.ledger.sequence)])

    def sync(self):
        self._writer.sync()

    def finish(self, task, replies, *, engine=None, **fields):
        """Open and finish a group. `replies` has each rollout's reward, and its reply or its list of samples."""
        weights = self.ledger.totals.step
        rollouts = [
            (reward, [sample(f"{task}{task}=", reply, weights=weights)] if isinstance(reply, str) else reply)
            for reward, reply in replies
        ]
        columns, extents = encode_group([SampleArrays(values) for _, samples in rollouts for _, values in samples])
        group = self.open()
        result = e.GroupFinished(
            group=group,
            env="sums",
            task=task,
            oldest_step=weights,
            rollouts=[e.Rollout(reward, "stop", [each for each, _ in samples]) for reward, samples in rollouts],
            payload=self._store(group, extents[0]),
            columns=columns,
            engines=[[engine]] * len(rollouts) if engine else [],
        )
        self.add(replace(result, **fields))
        return result

    def give_up(self, task, reason, *, said=None, engine=None):
        """Open a group, and drop it as a worker does. With `said`, it keeps its task and one transcript."""
        group, payload = self.open(), None
        if said:
            transcript = [Passage(f"{task}{task}=", starts_sample=True), Passage(said, label(0))]
            row = TASKS[task]
            kept = DroppedGroup(prompt=row["prompt"], answer=row["answer"], fields=row, transcripts=[transcript])
            payload = self._store(group, [np.frombuffer(encode_dropped(kept), np.uint8)])
        fields = {"reason": reason, "detail": "it broke", "payload": payload, "engines": [engine] if engine else []}
        self.add(e.GroupDropped(group=group, env="sums", task=task, **fields))

    def open(self):
        group = self.ledger.opened
        self.add(e.GroupsOpened(worker="worker", groups=[group]))
        return group

    def drop(self, result, reason, detail=""):
        drops = [e.Drop(result.group, reason, detail)]
        self.add(e.DropsCommitted(drops=drops, totals=totals_after(self.ledger, [], drops)))

    def commit(self, **fields):
        """Train a step on the finished groups. A rollout's advantage is its reward less a half."""
        ledger = self.ledger
        drops = [e.Drop(group, event.reason, event.detail) for group, event in ledger.failed.items()]
        groups = [self._results[group] for group in sorted(ledger.finished)]
        taken = [e.AcceptedGroup(each.group, [rollout.reward - 0.5 for rollout in each.rollouts]) for each in groups]
        plan, totals = e.RankPlan(max_tokens=8, ranks=[]), totals_after(ledger, taken, drops)
        self.add(e.StepCommitted(taken=taken, drops=drops, plan=plan, totals=totals, **fields))
        self.add(e.StepTrained(step=totals.step, metrics={"step": totals.step}))

    def go_back(self, step, *changes, parent=None, changed_envs=(), then=()):
        recording = Recording(self.dir)
        rewind = plan_rewind(recording, step, configured_weights={"sums": 1}, weights=None)
        write_rewind(recording, rewind, rewind.announce(changes, parent=parent, changed_envs=changed_envs), then=then)
        self.ledger = Ledger(holds_steps=False)
        for sequence, (_, record) in enumerate(recording.since_step(step), start=1):
            self.ledger.apply(sequence, record.event.subject, record.event)
        self._writer = RecordingWriter(recording)

    def evaluate(self, rewards):
        """Evaluate the present weights. `rewards` has the reward of each task's one rollout, or why the task failed."""
        step, results = self.ledger.totals.step, []
        summary = e.Evaluated(label=label(step), metrics={})
        with EvaluationWriter(self.dir, step) as writer:
            for task, reward in rewards.items():
                outcome = {"failed": reward, "detail": "it broke"}
                if not isinstance(reward, str):
                    outcome = {"rewards": [reward], "passed": [reward >= 1], "finish_reasons": ["length"]}
                    outcome["stored"] = writer.store([[sample(f"{task}{task}=", "77", weights=step)]])
                results.append(TaskResult(env="sums", task=task, answer=TASKS[task]["answer"], **outcome))
            writer.commit(summary, results)
        self.add(summary)

    @property
    def _results(self):
        events = (record.event for _, record in Recording(self.dir).history())
        return {event.group: event for event in events if isinstance(event, e.GroupFinished)}

    def _store(self, group, arrays):
        pieces = [array.ravel().view(np.uint8) for array in arrays]
        return self.files.write(f"{group_bucket(group)}/{group:032x}", 0, [pieces])


def eventful_run(folder):
    """Three steps. Task 1 is solved only in a stale group, 3 only in a superseded one, and 2 always crashes.

    | step | groups |
    | 1 | 0: task 0; 1: task 1; 2: task 2, given up |
    | 2 | 3: task 3; 4: task 1, stale; 5: task 2, given up; 6: task 4, skipped |
    | 3, undone | 7: task 3; 8: task 2, given up; 9: no result |
    | 3 | 10: task 0 |
    | none yet | 11: task 4 |
    """
    run = WrittenRun(folder)
    run.evaluate({5: 1.0, 6: 0.0})
    run.finish(0, [(1.0, "0"), (0.0, "12")], engine="engine-0", metrics={"acc": [0.0, None]}, split="even", masked=[1])
    run.finish(1, [(0.0, "3"), (0.0, "44")], engine="engine-1")
    run.give_up(2, "env_failed", said="5", engine="engine-1")
    run.commit()
    run.finish(3, [(0.5, "5"), (0.0, "7")], engine="spot-0")
    run.drop(run.finish(1, [(1.0, "2"), (0.0, "9")], engine="engine-0"), "stale", "lag 2")
    run.give_up(2, "timeout")
    run.give_up(4, "skipped_easy")
    run.commit()
    run.finish(3, [(1.0, "6"), (1.0, "6")], engine="spot-0")
    run.give_up(2, "env_failed", said="8")
    run.open()
    run.commit()
    run.go_back(2, "env.sums.reward: the code has changed")
    run.finish(0, [(1.0, "0"), (1.0, "00")], engine="engine-0", metrics={"acc": [1.0, 1.0]})
    run.commit()
    run.evaluate({5: 0.0, 6: "reward_timeout"})
    run.finish(4, [(1.0, "8"), (0.0, "1")], engine="engine-1")
    return run
