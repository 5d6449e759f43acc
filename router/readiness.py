"""Checks that generation works, before any task is spent on finding out."""

import asyncio
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager

import httpx

from router.generate import GenerateClient, Session
from router.generate_wire import BadReply, Request, RequestRefused
from schemas.errors import KNOWN_VLLM, EngineError, RoutingError, RunError


async def await_generation(
    client: GenerateClient,
    timeout_s: float,
    within: Callable[[float], AbstractAsyncContextManager[object]],
    *,
    top_k: int = 0,
) -> None:
    """Wait until a real request has passed through the router and come back with all that training needs.

    With a `top_k`, that includes kept sets.
    """
    request = Request([0, 1], max_tokens=2, temperature=1.0, top_k=top_k)
    with client.session("readiness") as session:
        try:
            async with within(timeout_s):
                while not await _generates(client, request, session):
                    await asyncio.sleep(0.2)
        except TimeoutError:
            cause = session.last_error or "it took the request and sampled nothing"
            raise EngineError(f"no request passed through {client.url} in {timeout_s:g} s; {cause}") from None


async def answers_a_request(url: str) -> bool:
    """Whether one small generate request succeeds. For a deployment that serves and does not train."""
    # An engine that returns kept sets refuses a request without a top_k.
    body = {"token_ids": [0, 1], "sampling_params": {"max_tokens": 2, "temperature": 1.0, "top_k": 1}}
    try:
        async with httpx.AsyncClient(trust_env=False, timeout=30) as client:
            return (await client.post(f"{url}/inference/v1/generate", json=body)).status_code == httpx.codes.OK
    except httpx.HTTPError:
        return False


async def _generates(client: GenerateClient, request: Request, session: Session) -> bool:
    try:
        (completion,) = await client.generate(request, session)
    except (RequestRefused, BadReply, RoutingError) as error:
        if isinstance(error, RequestRefused) and session.last_status == httpx.codes.NOT_FOUND:
            return False  # From a router that is starting.
        raise RunError(f"the engines behind {client.url} cannot be trained with: {error}. {KNOWN_VLLM}") from None
    return bool(completion.tokens)
