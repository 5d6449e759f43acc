"""Where a teacher's servers are, and checking one that the user started."""

from dataclasses import dataclass
from typing import Any

import httpx
from tokenizers import Tokenizer

from router.endpoints import http_url
from router.generate_wire import error_message
from router.teacher import authorization
from schemas.config.run import RunConfig
from schemas.config.teacher import TeacherConfig
from schemas.errors import ConfigError, EngineError, ModelError
from schemas.runtime.live import read_addresses
from schemas.runtime.run_dir import RunDir

_IDS_PER_REQUEST = 16384
_TIMEOUT_S = 60


@dataclass(frozen=True)
class ServedTeacher:
    name: str
    max_model_len: int | None


def teacher_urls(config: RunConfig, run_dir: RunDir) -> list[str]:
    """The user's server, or the launcher's replicas while it runs, or else where replicas started by hand listen."""
    teacher = config.teacher
    assert teacher is not None
    if teacher.url:
        return [teacher.url]
    if (addresses := read_addresses(run_dir)) and addresses.teachers:
        return addresses.teachers
    if not teacher.port:
        raise ConfigError("teacher.port = 0 asks a launcher for a free port, and none is running; name a port")
    return [http_url(config.inference.server.host, teacher.port + rank) for rank in range(teacher.replicas)]


def read_credential(teacher: TeacherConfig) -> str | None:
    try:
        return teacher.credential_file.read_text().strip() if teacher.credential_file else None
    except (OSError, UnicodeDecodeError) as error:
        raise ConfigError(f"teacher.credential_file: {error}") from None


def inspect_server(teacher: TeacherConfig, student: Tokenizer) -> ServedTeacher:
    """Check that the server at `teacher.url` has the vocabulary of `student`, and return what it serves.

    Raises `EngineError` if it does not answer, which may pass, and else `ConfigError` or `ModelError`.
    """
    assert teacher.url is not None
    headers = authorization(read_credential(teacher))
    with httpx.Client(base_url=teacher.url, headers=headers, trust_env=False, timeout=_TIMEOUT_S) as http:
        try:
            card = _call(http, "GET", "/v1/models")["data"][0]
            served = ServedTeacher(str(card["id"]), int(card.get("max_model_len") or 0) or None)
            ids = sorted(student.get_vocab().values())
            for start in range(0, len(ids), _IDS_PER_REQUEST):
                _check_texts(http, student, ids[start : start + _IDS_PER_REQUEST])
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            raise ConfigError(f"teacher.url: {teacher.url} does not answer as vLLM does: {error!r:.200}") from None
    return served


def _check_texts(http: httpx.Client, student: Tokenizer, ids: list[int]) -> None:
    """Raise `ModelError` unless the server decodes `ids` as the student does."""

    def differs(tokens: list[int]) -> bool:
        theirs = _call(http, "POST", "/detokenize", {"tokens": tokens})["prompt"]
        # Loaders of one tokenizer disagree on the spaces between tokens.
        return "".join(theirs.split()) != "".join(student.decode(tokens, skip_special_tokens=False).split())

    if not differs(ids):
        return
    while len(ids) > 1:
        first, second = ids[: len(ids) // 2], ids[len(ids) // 2 :]
        ids = first if differs(first) else second
    raise ModelError(
        f"teacher.url: {http.base_url} has another vocabulary than the student: its token {ids[0]} is not "
        f"{student.id_to_token(ids[0])!r}. Distillation compares the two models token by token"
    )


def _call(http: httpx.Client, method: str, path: str, body: object = None) -> Any:
    try:
        response = http.request(method, path, json=body)
    except httpx.HTTPError as error:
        raise EngineError(f"teacher.url: {http.base_url} did not answer: {error}") from None
    if response.status_code == httpx.codes.OK:
        return response.json()
    problem = f"teacher.url: {response.url} answered {response.status_code}: {error_message(response.content)}"
    if response.status_code in (httpx.codes.UNAUTHORIZED, httpx.codes.FORBIDDEN):
        raise ConfigError(f"{problem}; put its API key in teacher.credential_file")
    if response.status_code in (httpx.codes.BAD_GATEWAY, httpx.codes.SERVICE_UNAVAILABLE, httpx.codes.GATEWAY_TIMEOUT):
        raise EngineError(problem)
    raise ConfigError(f"{problem}; it must be a vLLM with its tokenizer, so started without --tokens-only")
