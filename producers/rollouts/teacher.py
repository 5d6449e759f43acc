"""Scoring a group's samples with the teacher."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from producers.envs.api import DropGroup
from producers.rollouts.deadlines import Deadlines
from router.generate_wire import BadReply, RequestRefused
from router.teacher import TeacherClient
from router.teacher_server import ServedTeacher, inspect_server, read_credential, teacher_urls
from schemas import columns
from schemas.config.inference import InferenceConfig
from schemas.config.run import RunConfig
from schemas.config.teacher import TeacherConfig
from schemas.errors import EngineError, RunError
from schemas.events import Sample
from schemas.group_payload import SampleArrays
from schemas.model.teacher import check_context_length, context_length
from schemas.runtime.heartbeat import Heartbeat
from schemas.runtime.run_dir import RunDir


@dataclass(frozen=True)
class Teacher:
    client: TeacherClient
    deadlines: Deadlines
    timeout_s: float
    max_model_len: int | None = None

    def shorten(self, inference: InferenceConfig, student_limit: int | None) -> InferenceConfig:
        """Limit conversations to what the teacher can score: a request needs room for one token after them."""
        if self.max_model_len is None:
            return inference
        limit = min(self.max_model_len - 1, inference.max_model_len or student_limit or self.max_model_len)
        return inference.model_copy(update={"max_model_len": limit})

    async def score(self, samples: Sequence[Sample], arrays: Sequence[SampleArrays]) -> list[SampleArrays]:
        """Return `arrays` with the column `teacher_logprobs`. Raises `DropGroup` for a sample that cannot be scored.

        While the teacher is down, this waits. Past the deadline it raises `EngineError`, which ends the worker and so
        leaves the group open for another.
        """
        sequences = [tuple(columns.dense(each.columns, columns.TOKENS).tolist()) for each in arrays]
        try:
            async with self.deadlines.within(self.timeout_s), asyncio.TaskGroup() as tasks:
                scores = {tokens: tasks.create_task(self._logprobs(list(tokens))) for tokens in set(sequences)}
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        except TimeoutError:
            cause = f"; last, {self.client.last_error}" if self.client.last_error else ""
            raise EngineError(
                f"the teacher scored no group in {self.timeout_s:g} s (teacher.timeout_s){cause}"
            ) from None
        return [
            _with_column(sample, each, scores[tokens].result())
            for sample, each, tokens in zip(samples, arrays, sequences, strict=True)
        ]

    async def _logprobs(self, tokens: list[int]) -> NDArray[np.float32]:
        try:
            return await self.client.logprobs(tokens)
        except (RequestRefused, BadReply) as error:
            raise DropGroup("teacher_failed", str(error)) from None


@asynccontextmanager
async def ready_teacher(
    config: RunConfig, run_dir: RunDir, student: Tokenizer, deadlines: Deadlines, heartbeat: Heartbeat
) -> AsyncIterator[Teacher]:
    """Give the run's teacher, once it has scored a real request."""
    settings, timeout_s = config.teacher, config.supervisor.startup_timeout_s
    assert settings is not None
    urls, name = teacher_urls(config, run_dir), None
    limit = context_length(config.model, config.inference.max_model_len)
    if settings.url:
        with heartbeat.waiting_for("the teacher"):
            served = await _await_server(settings, student, timeout_s)
        check_context_length(limit, served.max_model_len)
        name, limit = served.name, served.max_model_len
    credential = read_credential(settings)
    async with TeacherClient(urls, model=name, credential=credential, waiting_for=heartbeat.waiting_for) as client:
        await _await_scores(client, timeout_s)
        yield Teacher(client, deadlines, settings.timeout_s, limit)


async def _await_server(settings: TeacherConfig, student: Tokenizer, timeout_s: float) -> ServedTeacher:
    deadline = asyncio.get_running_loop().time() + timeout_s
    while asyncio.get_running_loop().time() < deadline:
        with suppress(EngineError):
            return await asyncio.to_thread(inspect_server, settings, student)
        await asyncio.sleep(1)
    return await asyncio.to_thread(inspect_server, settings, student)


async def _await_scores(client: TeacherClient, timeout_s: float) -> None:
    try:
        async with asyncio.timeout(timeout_s):
            await client.logprobs([0, 1])
    except TimeoutError:
        cause = client.last_error or "it took the request and gave no answer"
        raise EngineError(f"the teacher scored nothing in {timeout_s:g} s; {cause}") from None
    except (RequestRefused, BadReply) as error:
        raise RunError(f"the teacher cannot be distilled from: {error}") from None


def _with_column(sample: Sample, arrays: SampleArrays, logprobs: NDArray[np.float32]) -> SampleArrays:
    """Add the teacher's logprobs of the sampled tokens. Those of prompts and tools' results are left at zero."""
    values = np.zeros_like(logprobs)
    for span in sample.sampled:
        values[span.start : span.end] = logprobs[span.start : span.end]
    if not np.isfinite(values).all():
        raise DropGroup("teacher_failed", "the teacher's logprob of a sampled token is not finite")
    return replace(arrays, columns={**arrays.columns, columns.TEACHER_LOGPROBS.name: values})
