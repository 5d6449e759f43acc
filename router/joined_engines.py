"""Adding engines to a running vllm-router, and removing them, through its worker API."""

import asyncio
from collections.abc import Collection
from typing import Self

import httpx

from schemas.errors import EngineError

_TIMEOUT_S = 3
"""The router answers a call to add an engine only once that engine is healthy, and forgets a call that is given up."""


class RouterEngines:
    """The engines that the router at `url` sends requests to. `own` has the URLs of those that it was started with."""

    def __init__(self, url: str, own: Collection[str]) -> None:
        self._url = url
        self._own = set(own)
        self._http = httpx.AsyncClient(base_url=url, timeout=_TIMEOUT_S, verify=False, trust_env=False)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._http.aclose()

    async def keep_only(self, joined: set[str]) -> set[str]:
        """Remove every engine but the router's own and `joined`, and return those of `joined` that it lacks.

        Requests that a removed engine has already are still answered. Raises `EngineError`.
        """
        response = await self._call("GET", "/list_workers")
        try:
            listed = set(response.json()["urls"])
        except (ValueError, KeyError, TypeError):
            raise EngineError(f"the router at {self._url} did not list its engines: {response.text[:200]}") from None
        if not listed & self._own:
            raise EngineError(f"the router at {self._url} has none of the run's own engines")
        for url in listed - self._own - joined:
            await self._call("POST", "/remove_worker", url=url)
        return joined - listed

    async def add(self, urls: Collection[str]) -> None:
        """Add each of the engines that can be added. Raises `EngineError` if one cannot."""
        calls = [self._call("POST", "/add_worker", url=url) for url in urls]
        for result in await asyncio.gather(*calls, return_exceptions=True):
            if isinstance(result, BaseException):
                raise result

    async def _call(self, method: str, path: str, **query: str) -> httpx.Response:
        call = " ".join([path, *query.values()])
        try:
            response = await self._http.request(method, path, params=query)
        except httpx.HTTPError as error:
            cause = str(error) or type(error).__name__
            raise EngineError(f"the router at {self._url} did not answer {call}: {cause}") from None
        if response.status_code != httpx.codes.OK:
            answer = f"{response.status_code}: {response.text[:200]}"
            raise EngineError(f"the router at {self._url} answered {call} with {answer}")
        return response
