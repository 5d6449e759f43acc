"""A file of tasks. The first part is its suffix, and the rest are its lines."""

import json
import pickle

from producers.envs.tasks import read_tasks
from schemas.config.rollouts import EnvConfig
from schemas.errors import ConfigError

_CALL = {"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}
_MESSAGES = [
    {"role": "user", "content": [{"type": "text", "text": "é?"}]},
    {"role": "assistant", "tool_calls": [_CALL]},
]
_ROWS = [
    {"prompt": "1, 2", "reward": {"truth": 3}, "image": ""},
    {"prompt": _MESSAGES, "reward.truth": "4", "images": []},
]


def seeds():
    files = [
        [".jsonl", *map(json.dumps, _ROWS)],
        [".json", "```json", json.dumps({"data": _ROWS}), "```"],
        [
            ".csv",
            "Tasks,",
            "Prompt, reward.truth,",
            '"Say ""é"",\ntwice",007',
            "\"[{'role': 'user', 'content': 'a'}]\",1",
        ],
        [".tsv", "prompt\treward", json.dumps(_MESSAGES) + '\t{"truth": 1}'],
    ]
    return [[line.encode() for line in lines] for lines in files]


def check(parts, directory):
    suffix = parts[0].decode() if parts[0] in (b".json", b".jsonl", b".tsv") else ".csv"
    path = directory / f"tasks{suffix}"
    path.write_bytes(b"\n".join(parts[1:]))
    try:
        tasks = read_tasks(EnvConfig(tasks=path, answer_column="reward.truth"), key="env.fuzz", needs_answer=True)
    except ConfigError:
        return False
    for _, task in tasks:
        assert task.prompt
        assert task.answer is not None
        pickle.dumps(task)  # As on its way to a reward's process.
    return True
