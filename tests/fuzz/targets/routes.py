"""An engine's reply with routes. The first part is JSON, in which the string "@N" stands for part N in base64."""

import base64
import io
import json
import re

import numpy as np

from schemas.errors import RoutingError
from schemas.routed_experts import MoeLayout, decode_response

_LAYOUT = MoeLayout(num_layers=3, moe_layers=(1, 2), num_experts=8, top_k=2)
_PROMPT_TOKENS, _START = 3, 1
_ROWS = (np.arange(4 * 3 * 2) % 8).astype(np.int16).reshape(4, 3, 2)


def seeds():
    def reply(routes, **more):
        return json.dumps({"choices": [{"token_ids": [9, 9], "routed_experts": routes}], **more}).encode()

    def raw(rows, part, **more):
        return {"data": f"@{part}", "shape": list(rows.shape), "dtype": "int16", **more}

    np.save(npy := io.BytesIO(), _ROWS[_START:])
    prompt, completion = _ROWS[:_PROMPT_TOKENS], _ROWS[_PROMPT_TOKENS:]
    in_two = reply(raw(completion, 2, encoding="base64"), prompt_routed_experts=raw(prompt[None], 1, encoding="base64"))
    return [
        [reply("@1"), npy.getvalue()],
        [reply(raw(_ROWS[_START:], 1, start=_START)), _ROWS[_START:].tobytes()],
        [in_two, prompt.tobytes(), completion.tobytes()],
    ]


def check(parts, directory):
    try:
        body = json.loads(re.sub(rb"@(\d)", lambda at: base64.b64encode(parts[int(at[1]) % len(parts)]), parts[0]))
    except (ValueError, RecursionError):
        return False
    try:
        rows = decode_response(body, layout=_LAYOUT, prompt_len=_PROMPT_TOKENS, start=_START)
    except RoutingError:
        return False
    tokens = _PROMPT_TOKENS + len(body["choices"][0]["token_ids"])
    assert (rows.shape, rows.dtype) == ((tokens - 1 - _START, 2, 2), np.uint8)
    assert (rows < _LAYOUT.num_experts).all()
    assert (rows[..., 0] != rows[..., 1]).all()
    return True
