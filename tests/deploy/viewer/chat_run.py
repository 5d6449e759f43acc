"""A written run of a thinking model with tools and experts, under Qwen3's own chat template."""

import numpy as np

from producers.rollouts.template import Template
from schemas import events as e
from schemas.group_payload import SampleArrays, encode_group
from schemas.payload import group_bucket
from schemas.routed_experts import MoeLayout
from tests.deploy.inspection.written_run import WrittenRun, label
from tests.producers.chat.families import ARGUMENTS, BY_NAME, TOOLS

MARKUP = "<img src=x onerror=\"document.title='broken'\"><script>document.title='broken'</script><b>bold</b>"
LAYOUT = MoeLayout(num_layers=5, moe_layers=(1, 2, 3, 4), num_experts=16, top_k=2)
TASKS = [
    {"prompt": "Will it rain in Zürich? ☔", "answer": "No rain."},
    {"prompt": f"Repeat {MARKUP}", "answer": f"{MARKUP}\u202e"},
]
CONFIG = """
max_steps = 2
model.name = "../model"
[env.sums]
tasks = "../tasks.jsonl"
"""
QWEN = BY_NAME["Qwen3"]
FORECAST = "Sunny for two days."


def routes_of(tokens):
    """Layer `n` sends a token to expert `n`, and to one of the last eight that its id decides."""
    routes = np.empty((len(tokens) - 1, len(LAYOUT.moe_layers), LAYOUT.top_k), LAYOUT.dtype)
    routes[:, :, 0] = 8 + tokens[:-1, None] % 8
    routes[:, :, 1] = LAYOUT.moe_layers
    return routes


def tool_rollout(template, prompt, reasoning, answer):
    """One sample: the weights of step 0 call a tool, and those of step 1 answer. Each logprob is -id / 100."""
    opening = template.render([{"role": "user", "content": prompt}], TOOLS)
    result = f"\n<|im_start|>user\n<tool_response>\n{FORECAST}\n</tool_response><|im_end|>\n<|im_start|>assistant\n"
    stretches = [opening, QWEN.write(reasoning, "", ARGUMENTS[:1]), result, QWEN.write("That settles it.", answer)]
    ids, spans, logprobs = [], [], []
    for number, text in enumerate(stretches):
        own = template.encode(text)
        if number % 2:
            spans.append(e.Span(len(ids), len(ids) + len(own), label(number // 2)))
        ids += own
        logprobs += [-token / 100 * (number % 2) for token in own]
    return e.Sample(len(ids), spans), {"tokens": np.array(ids, np.int32), "logprobs": np.array(logprobs, np.float32)}


def chat_run(folder):
    """Step 1 has group 0, about the weather, and group 1, whose every text is markup."""
    QWEN.model(folder / "model")
    run = WrittenRun(folder, TASKS, CONFIG)
    template = Template(run.config.model, {})
    run.add(e.ModelAnnounced(layout=LAYOUT, vocab_size=300, max_positions=None))
    replies = [
        [(1.0, "I should ask for the forecast.", "No rain."), (0.0, "Let me look.", "Take an umbrella.")],
        [(1.0, MARKUP, MARKUP), (0.0, "Hm.", "\x1b[2J\u202egnp.exe")],
    ]
    for task, own in enumerate(replies):
        rollouts = [(reward, [tool_rollout(template, TASKS[task]["prompt"], *said)]) for reward, *said in own]
        arrays = [SampleArrays(values, [routes_of(values["tokens"])]) for _, [(_, values)] in rollouts]
        pieces = [[array.ravel().view(np.uint8) for array in extent] for extent in encode_group(arrays)[1]]
        payload = run.files.write(f"{group_bucket(task)}/{task + 100:032x}", 0, pieces)
        part = MARKUP if task else "correct"
        run.finish(task, rollouts, engine="engine-0", payload=payload, metrics={part: [1.0, 0.0]})
    run.give_up(0, MARKUP)
    run.commit()
    return run
