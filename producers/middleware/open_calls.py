"""Which admin calls this engine is working on, so that the admin can tell a slow call from one that the network lost."""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

from producers.middleware.asgi import HttpError

_REMEMBERED_WITHDRAWALS = 1024


class OpenCalls:
    def __init__(self) -> None:
        self._open: set[bytes] = set()
        self._withdrawn: deque[bytes] = deque(maxlen=_REMEMBERED_WITHDRAWALS)

    @contextmanager
    def working_on(self, call_id: bytes) -> Iterator[None]:
        if call_id in self._withdrawn:
            raise HttpError(409, "The caller withdrew this call before it arrived.")
        self._open.add(call_id)
        try:
            yield
        finally:
            self._open.discard(call_id)

    def withdraw(self, call_id: bytes) -> bool:
        """Withdraw a call, unless it is under way. Should it arrive after all, it cannot undo the calls made since."""
        if call_id in self._open:
            return False
        self._withdrawn.append(call_id)
        return True
