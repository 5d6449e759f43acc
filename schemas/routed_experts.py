"""Routed experts: which experts each token went through, read from an engine's reply and checked.

Inside rollbus, routes are `[rows, moe_layers, top_k]` in `MoeLayout.dtype`, and row `i` belongs to token `i`.
This module is loaded in vLLM's environment too, so it needs no more than numpy and pybase64.
"""

import functools
import io
import math
import re
from dataclasses import dataclass
from typing import Any

import numpy as np
import pybase64

from schemas.errors import RoutingError

MAX_ROUTE_BYTES = 1 << 30
"""The largest array of routes that is read: a million tokens at 128 layers and top-8."""

_MAX_TOP_K = 256
"""Filler routes take up to `num_experts * top_k` ids for each layer."""

_NPY_HEADER = re.compile(
    rb"\x93NUMPY\x01\x00..\{'descr': '([^']*)', 'fortran_order': (False|True), "
    rb"'shape': \((\d{1,20}), (\d{1,20}), (\d{1,20})\), \} *\n",
    re.DOTALL,
)
_NPY_DTYPES = {np.dtype(f"<{kind}{size}").str: np.dtype(f"<{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8)}
_RAW_DTYPES = {dtype.name: dtype for dtype in _NPY_DTYPES.values()}
_CHOICES_PER_CHUNK = 1 << 15  # Few enough for the repeat check to stay in the CPU's cache.


@dataclass(frozen=True)
class MoeLayout:
    """The shape of a mixture-of-experts model's routing. Raises `RoutingError` if the numbers do not fit together."""

    num_layers: int
    """The number of decoder layers, dense layers included."""
    moe_layers: tuple[int, ...]
    """The indices of the decoder layers that have experts, in ascending order."""
    num_experts: int
    """The number of routed experts in each MoE layer."""
    top_k: int
    """The number of experts that each token goes through in each MoE layer."""

    def __post_init__(self) -> None:
        layers = tuple(self.moe_layers)  # JSON gives a list, which cannot be hashed.
        object.__setattr__(self, "moe_layers", layers)
        if not layers or list(layers) != sorted(set(layers)) or layers[0] < 0 or layers[-1] >= self.num_layers:
            raise RoutingError(f"moe_layers must be one or more of {self.num_layers} layers, ascending; got {layers}")
        if not 1 <= self.top_k <= self.num_experts <= 1 << 16:
            raise RoutingError(f"need 1 <= top_k <= num_experts <= 65536; got {self.top_k} and {self.num_experts}")
        if self.top_k > _MAX_TOP_K:
            raise RoutingError(f"a token may go through at most {_MAX_TOP_K} experts of a layer; got {self.top_k}")

    @property
    def dtype(self) -> np.dtype[Any]:
        """The type in which expert ids are stored: uint8 for up to 256 experts, and otherwise uint16.

        It follows from the model, never from the ids that one reply happens to hold.
        """
        return np.dtype(np.uint8 if self.num_experts <= 256 else np.uint16)


def decode_response(
    body: dict[str, Any], *, layout: MoeLayout, prompt_len: int, start: int = 0, choice: int = 0
) -> np.ndarray:
    """Read and validate the routed experts in `body`, an engine's parsed JSON reply.

    `prompt_len` is the prompt's length in tokens, `start` is the request's `routed_experts_prompt_start`, and `choice`
    is an index into the reply's `choices`.

    Returns a C-contiguous array `[rows, moe_layers, top_k]` of `layout.dtype`, in which row `i` belongs to token
    `start + i` of the prompt and completion together. The last token never went through the model, so it has no row,
    and a row that the engine sends for it is dropped. Raises `RoutingError` if the routes are missing, have the wrong
    shape, or hold an expert id that is out of range or repeated.
    """
    if not 0 <= start <= prompt_len:
        raise RoutingError(f"start must lie in the prompt's {prompt_len} tokens, got {start}")
    payload, completion_len = _read_choice(body, choice)
    end = prompt_len + completion_len
    prompt_part = body.get("prompt_routed_experts")
    if prompt_part is not None:
        return _join_split(prompt_part, payload, layout, start, prompt_len, end)
    if isinstance(payload, dict) and "encoding" in payload:
        raise RoutingError("the reply has the completion's routes but no prompt_routed_experts from the prefill engine")
    return _checked(_without_last_token(_decode(payload, start), start, end), layout, start)


def encode_npy(array: np.ndarray) -> str:
    """Routes as stock vLLM sends them: a `.npy` file in base64."""
    return pybase64.b64encode_as_string(_npy_header(array.dtype.str, array.shape) + array.tobytes())


def decode_npy(text: str) -> np.ndarray:
    """The `[rows, layers, top_k]` integers in stock vLLM's base64 `.npy` string. The ids are not checked."""
    raw = _from_base64(text)
    header = _NPY_HEADER.match(raw)
    if header is None:
        raise RoutingError("routed experts are not a .npy file of [rows, layers, top_k]")
    descr, fortran_order, *sizes = header.groups()
    dtype = _integer_dtype(descr.decode("latin-1"), _NPY_DTYPES)
    shape = [int(size) for size in sizes]
    _check_size(shape, dtype)
    data = memoryview(raw)[header.end() :]
    return _as_array(data, shape[::-1], dtype).T if fortran_order == b"True" else _as_array(data, shape, dtype)


def filler_routes(rows: int, layout: MoeLayout) -> np.ndarray:
    """Routes for tokens that have none, such as padding: `[rows, moe_layers, top_k]`.

    Masked tokens are still sent to their experts, so constant ids would overload one expert-parallel rank. Here no row
    repeats an id, and even a few rows fall evenly on the experts and on contiguous shards of them.
    """
    cycle = _filler_cycle(layout)
    return cycle.take(np.arange(rows) % len(cycle), axis=0)


def _read_choice(body: dict[str, Any], index: int) -> tuple[object, int]:
    try:
        choice = body["choices"][index]
        return choice.get("routed_experts"), len(choice["token_ids"])
    except (LookupError, TypeError, AttributeError):
        raise RoutingError(f"the reply has no choice {index} with token_ids") from None


def _join_split(
    prompt_part: object, completion_part: object, layout: MoeLayout, start: int, prompt_len: int, end: int
) -> np.ndarray:
    prompt = _decode(prompt_part, 0)
    if len(prompt) != prompt_len:
        raise RoutingError(f"prompt_routed_experts has {len(prompt)} rows for a prompt of {prompt_len} tokens")
    head = _checked(prompt[start : end - 1], layout, start)
    if completion_part is None and end - prompt_len <= 1:  # Generation ended at prefill.
        return head
    completion = _without_last_token(_decode(completion_part, prompt_len), prompt_len, end)
    return np.concatenate([head, _checked(completion, layout, prompt_len)]) if len(completion) else head


def _decode(payload: object, start: int) -> np.ndarray:
    if isinstance(payload, str):
        return decode_npy(payload)
    if isinstance(payload, dict):
        return _decode_raw(payload, start)
    if payload is None:
        raise RoutingError("the reply has no routed experts; start the engine with --enable-return-routed-experts")
    found = "nested lists" if isinstance(payload, list) else f"a value of type {type(payload).__name__}"
    raise RoutingError(f"routed experts came as {found}; only the compact base64 forms are read")


def _decode_raw(payload: dict[str, Any], start: int) -> np.ndarray:
    """Raw ids beside their shape. The split form names its `encoding`, and prime-rl's its `start`."""
    # Servers that send base85 name neither.
    encoding = payload.get("encoding", "base64" if "start" in payload else "base85")
    if encoding != "base64":
        raise RoutingError(
            f"routed experts came as {encoding!s:.20}; only base64, with an encoding or a start, is read"
        )
    if payload.get("start", start) != start:
        raise RoutingError(f"routed experts start at token {payload['start']!r:.20}, but {start} was asked for")
    dtype = _integer_dtype(str(payload.get("dtype", "uint8")), _RAW_DTYPES)
    shape = payload.get("shape")
    if isinstance(shape, list) and len(shape) == 4 and shape[0] == 1:
        shape = shape[1:]
    if not (isinstance(shape, list) and len(shape) == 3 and all(type(size) is int and size >= 0 for size in shape)):
        raise RoutingError(f"the shape of routed experts must be [rows, layers, top_k], got {shape!r:.60}")
    _check_size(shape, dtype)
    return _as_array(memoryview(_from_base64(payload.get("data"))), shape, dtype)


def _integer_dtype(name: str, known: dict[str, np.dtype[Any]]) -> np.dtype[Any]:
    if name not in known:
        raise RoutingError(f"expert ids must be little-endian integers, got dtype {name!r:.20}")
    return known[name]


def _check_size(shape: list[int], dtype: np.dtype[Any]) -> None:
    if math.prod(size or 1 for size in shape) * dtype.itemsize > MAX_ROUTE_BYTES:
        raise RoutingError(f"routed experts of shape {shape!r:.80} are over the limit of {MAX_ROUTE_BYTES} bytes")


def _from_base64(text: object) -> bytearray:
    if not isinstance(text, str):
        raise RoutingError(f"the data of routed experts must be a base64 string, got {type(text).__name__}")
    if len(text) // 4 * 3 > MAX_ROUTE_BYTES:
        raise RoutingError(f"routed experts of {len(text)} characters are over the limit of {MAX_ROUTE_BYTES} bytes")
    try:
        return pybase64.b64decode_as_bytearray(text, validate=True)
    except ValueError:
        raise RoutingError("routed experts are not valid base64 (base85 is not read)") from None


def _as_array(data: memoryview, shape: list[int], dtype: np.dtype[Any]) -> np.ndarray:
    needed = math.prod(shape) * dtype.itemsize
    if len(data) != needed:
        raise RoutingError(f"routed experts of shape {shape} in {dtype} need {needed} bytes, got {len(data)}")
    return np.frombuffer(data, dtype).reshape(shape)


def _without_last_token(rows: np.ndarray, start: int, end: int) -> np.ndarray:
    needed = max(end - 1 - start, 0)
    if len(rows) < needed:
        raise RoutingError(
            f"token {start + len(rows)} has no routes: {end} tokens need {needed} rows from token {start} on, "
            f"got {len(rows)}"
        )
    if len(rows) > end - start:
        raise RoutingError(f"got {len(rows)} rows of routes for the {end - start} tokens from token {start} on")
    return rows[:needed]


def _checked(rows: np.ndarray, layout: MoeLayout, start: int) -> np.ndarray:
    """The MoE layers of `rows`, whose first row belongs to token `start`, once every id in them has proved sound."""
    _, layers, top_k = rows.shape
    if top_k != layout.top_k:
        raise RoutingError(f"routes name {top_k} experts for each token, but the model chooses {layout.top_k}")
    if layers != len(layout.moe_layers):
        if layers != layout.num_layers:
            raise RoutingError(
                f"routes cover {layers} layers, but the model has {layout.num_layers} decoder layers, "
                f"{len(layout.moe_layers)} of them MoE"
            )
        rows = rows.take(layout.moe_layers, axis=1)
    # The range is checked before the ids are narrowed, which would wrap a bad one into a good one.
    if rows.size and (rows.max() >= layout.num_experts or (rows.dtype.kind == "i" and rows.min() < 0)):
        outside = ((rows < 0) | (rows >= layout.num_experts)).any(axis=-1)
        raise _bad_row(rows, int(outside.argmax()), layout, start, f"ids must be 0 to {layout.num_experts - 1}")
    rows = np.ascontiguousarray(rows, layout.dtype)
    repeat = _first_repeat(rows.reshape(-1, top_k))
    if repeat is not None:
        raise _bad_row(rows, repeat, layout, start, "an expert is repeated, as when the engine did not record the row")
    return rows


def _first_repeat(choices: np.ndarray) -> int | None:
    """The first row of `choices` that holds an id twice. Comparing whole columns is far quicker than sorting rows."""
    for offset in range(0, len(choices), _CHOICES_PER_CHUNK):
        columns = np.ascontiguousarray(choices[offset : offset + _CHOICES_PER_CHUNK].T)
        if any(np.count_nonzero(columns[gap:] == columns[:-gap]) for gap in range(1, len(columns))):
            ordered = np.sort(columns, axis=0)
            return offset + int((ordered[1:] == ordered[:-1]).any(axis=0).argmax())
    return None


def _bad_row(rows: np.ndarray, index: int, layout: MoeLayout, start: int, why: str) -> RoutingError:
    row, slot = divmod(index, len(layout.moe_layers))
    return RoutingError(f"token {start + row}, layer {layout.moe_layers[slot]} has {rows[row, slot].tolist()}: {why}")


@functools.lru_cache(maxsize=1024)
def _npy_header(descr: str, shape: tuple[int, ...]) -> bytes:
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": descr, "fortran_order": False, "shape": shape})
    return header.getvalue()


@functools.lru_cache(maxsize=16)
def _filler_cycle(layout: MoeLayout) -> np.ndarray:
    """The shortest run of filler rows that gives every expert the same load."""
    experts = np.array(_spread(layout.num_experts), layout.dtype)
    rows = np.resize(experts, math.lcm(layout.num_experts, layout.top_k)).reshape(-1, 1, layout.top_k)
    return rows.repeat(len(layout.moe_layers), axis=1)


def _spread(count: int) -> list[int]:
    """0 to `count - 1` in an order that takes turns between the halves, then between their halves, and so on.

    It is bit reversal, carried over to counts with other prime factors than 2.
    """
    if count == 1:
        return [0]
    parts = next(factor for factor in range(2, count + 1) if count % factor == 0)
    size = count // parts
    return [part * size + index for index in _spread(size) for part in range(parts)]
