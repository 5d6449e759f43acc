"""What all events share, and how they name weights and files."""

import re
import secrets
from typing import Annotated, ClassVar

from msgspec import Meta, Struct

_LABEL = re.compile(r"\A[0-9]{1,12}-[0-9a-f]{8}\Z")
Label = Annotated[str, Meta(pattern=_LABEL.pattern)]
"""One publication of weights: the step, and a random part so that a step trained again has another label."""
RunPath = Annotated[str, Meta(pattern=r"\A(weights|checkpoints)/[0-9a-z_-]+\Z")]


def new_label(step: int) -> str:
    return f"{step}-{secrets.token_hex(4)}"


def is_label(text: str) -> bool:
    return bool(_LABEL.match(text))


def label_step(label: str) -> int:
    return int(label.partition("-")[0])


class BaseEvent(Struct, frozen=True, kw_only=True, omit_defaults=True, tag=True):
    topic: ClassVar[str]

    @property
    def subject(self) -> str:
        """Where in the log the event goes. It is built from constants and integers alone."""
        return self.topic
