"""The steps since the last checkpoint, which a trainer that restarts will need again."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from msgspec import msgpack

from schemas.events import GroupFinished, StepCommitted, encode_event

_manifests = msgpack.Decoder(StepCommitted)
_groups = msgpack.Decoder(GroupFinished)


@dataclass(frozen=True)
class CommittedStep:
    manifest: StepCommitted
    groups: list[GroupFinished]
    """In the manifest's order."""


@dataclass(frozen=True)
class EncodedStep:
    """A committed step as the bytes of its events, which take about a tenth of the memory of their objects."""

    manifest: bytes
    groups: list[bytes]

    def decode(self) -> CommittedStep:
        return CommittedStep(_manifests.decode(self.manifest), [_groups.decode(group) for group in self.groups])


class CommittedSteps(Mapping[int, CommittedStep]):
    """Steps by their numbers. Each look-up decodes its step afresh, but `in` does not."""

    def __init__(self) -> None:
        self.encoded: dict[int, EncodedStep] = {}

    def add(self, manifest: StepCommitted, groups: list[GroupFinished]) -> None:
        self.encoded[manifest.step] = EncodedStep(encode_event(manifest), [encode_event(group) for group in groups])

    def forget_through(self, step: int) -> None:
        self.encoded = {number: encoded for number, encoded in self.encoded.items() if number > step}

    def __getitem__(self, step: int) -> CommittedStep:
        return self.encoded[step].decode()

    def __contains__(self, step: object) -> bool:
        return step in self.encoded

    def __iter__(self) -> Iterator[int]:
        return iter(self.encoded)

    def __len__(self) -> int:
        return len(self.encoded)
