"""Carries a prompt's routed experts from the prefill engine to the decode engine, and joins them to the completion's.

The router returns only decode's reply, but copies prefill's `kv_transfer_params` into decode's request, unknown keys included.
The label of prefill's weights travels the same way, and decode takes no KV from other weights than its own.
So does prefill's name, which decode adds to its reply.
"""

import json
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from producers.middleware.asgi import (
    App,
    HttpError,
    Message,
    Receive,
    Scope,
    Send,
    header,
    receive_from,
    to_json,
    with_length,
)
from producers.middleware.replies import with_engine_name
from schemas.engine_names import is_engine_name
from schemas.errors import RoutingError
from schemas.request_limits import TOO_MANY_VALUES, has_too_many_values
from schemas.routed_experts import decode_npy, encode_npy

ASKED_START = "asked_prompt_start"
"""A key of decode's request: the client's own `routed_experts_prompt_start`, for an engine that has to compute the prompt after all."""
RECOMPUTED = "prompt_recomputed"
"""A key of decode's reply: it computed the prompt itself, so its rows are complete and prefill's do not apply."""

_PROMPT_ROWS = "prompt_routed_experts"
_LABEL = "prefill_weight_version"
_NAME = "prefill_engine"
_START = "routed_experts_prompt_start"

_Json = dict[str, Any]


async def relay_routes(
    app: App, scope: Scope, body: bytes, receive: Receive, send: Send, *, label: str | None, name: str | None = None
) -> None:
    """Serve one generate request. Unless it is a prefill or a decode leg, it is passed on without being parsed.

    `label` is that of this engine's weights, or None while they change. `name` is the engine's, if it has one.
    """
    request = _parse_leg(body) if b'"do_remote_' in body else None
    if request and request["kv_transfer_params"].get("do_remote_decode"):
        send = _EditingSend(send, partial(_move_routes_to_transfer_params, name=name))
    elif request and request["kv_transfer_params"].get("do_remote_prefill"):
        prefill_name = request["kv_transfer_params"].pop(_NAME, None)
        if request["kv_transfer_params"].pop(_LABEL, label) == label:
            if name and is_engine_name(prefill_name):
                send = partial(_send_naming, send, prefill_name)
            send = _EditingSend(send, _RouteJoiner(request).join)
        else:
            del request["kv_transfer_params"]  # This engine then computes the prompt, and its routes, itself.
        body = to_json(request)
        scope = {**scope, "headers": with_length(scope["headers"], body)}
    await app(scope, receive_from(body, receive), send)


def _parse_leg(body: bytes) -> _Json | None:
    """Parse a prefill or decode request. None if it is malformed, which is left for the engine to refuse."""
    if has_too_many_values(body):
        raise HttpError(413, TOO_MANY_VALUES)
    try:
        request: _Json = json.loads(body)
        well_formed = (
            isinstance(request["kv_transfer_params"], dict)
            and isinstance(request["token_ids"], list)
            and isinstance(request["sampling_params"].get(_START) or 0, int)
        )
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return None
    return request if well_formed else None


async def _send_naming(send: Send, name: str, message: Message) -> None:
    await send(with_engine_name(message, name) if message["type"] == "http.response.start" else message)


def _move_routes_to_transfer_params(reply: _Json, name: str | None) -> None:
    """Move the prompt's rows to where the router will pass them on, with their label. Every choice has the same ones."""
    if reply.get("kv_transfer_params") and reply["choices"]:
        reply["kv_transfer_params"][_PROMPT_ROWS] = reply["choices"][0].get("routed_experts")
        if versions := reply["choices"][0].get("weight_versions"):
            reply["kv_transfer_params"][_LABEL] = versions[0]["version"]
        if name:
            reply["kv_transfer_params"][_NAME] = name
        for choice in reply["choices"]:
            choice["routed_experts"] = None


class _RouteJoiner:
    """Takes prefill's rows out of decode's request, has decode start where they end, and puts them in front of decode's."""

    def __init__(self, request: _Json) -> None:
        transfer, sampling = request["kv_transfer_params"], request["sampling_params"]
        start = sampling.get(_START) or 0
        transfer[ASKED_START] = start
        self._prompt_rows_wanted = len(request["token_ids"]) - start
        self._head = _read_rows(transfer.pop(_PROMPT_ROWS, None))
        self._sampled: Counter[int] = Counter()
        if self._head is not None and start >= 0 and len(self._head) <= self._prompt_rows_wanted:
            # Not the prompt's length: for a recurrent model, prefill leaves the last token to decode.
            sampling[_START] = start + len(self._head)
        else:
            self._head = None

    def join(self, reply: _Json) -> None:
        if (reply.get("kv_transfer_params") or {}).get(RECOMPUTED):
            return
        for choice in reply.get("choices", ()):
            self._sampled[choice["index"]] += len(choice.get("token_ids") or ())
            if choice.get("routed_experts") is not None:
                wanted = self._prompt_rows_wanted + self._sampled[choice["index"]] - 1
                choice["routed_experts"] = self._joined(_read_rows(choice["routed_experts"]), wanted)

    def _joined(self, tail: np.ndarray | None, wanted: int) -> str | None:
        """Concatenate prefill's rows and decode's.

        None unless they fit exactly, since wrong routes are worse than none.
        """
        head = self._head
        if head is None or tail is None or head.shape[1:] != tail.shape[1:]:
            return None
        if len(tail) == wanted and len(head) == self._prompt_rows_wanted:
            tail = tail[len(head) :]  # Decode sent rows for the prompt too, which it never ran.
        fits = len(head) + len(tail) == wanted and len(head) >= self._prompt_rows_wanted - 1
        return encode_npy(np.concatenate([head, tail])) if fits else None


def _read_rows(text: object) -> np.ndarray | None:
    try:
        rows = decode_npy(text) if isinstance(text, str) else None
    except RoutingError:
        return None
    return rows if rows is not None and rows.ndim == 3 else None


class _EditingSend:
    """A `send` that lets `edit` change a successful JSON reply, or each event of a streamed one."""

    def __init__(self, send: Send, edit: Callable[[_Json], None]) -> None:
        self._send = send
        self._edit = edit
        self._start: Message = {}
        self._streaming = False
        self._pending = b""

    async def __call__(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self._start = message
            self._streaming = header(message, b"content-type").startswith(b"text/event-stream")
            if self._streaming or message["status"] != 200:
                await self._send(message)
            return
        if self._start["status"] != 200:
            await self._send(message)
            return
        self._pending += message.get("body", b"")
        if self._streaming:
            *events, self._pending = self._pending.split(b"\n\n")
            await self._send({**message, "body": b"".join(self._edited_event(event) + b"\n\n" for event in events)})
        elif not message.get("more_body"):
            body = self._edited(self._pending)
            await self._send({**self._start, "headers": with_length(self._start["headers"], body)})
            await self._send({**message, "body": body})

    def _edited_event(self, event: bytes) -> bytes:
        return b"data: " + self._edited(event.removeprefix(b"data: ")) if event.startswith(b"data: {") else event

    def _edited(self, text: bytes) -> bytes:
        reply = json.loads(text)
        if isinstance(reply, dict):  # vLLM answers `null` to a client that has gone.
            self._edit(reply)
        return to_json(reply)
