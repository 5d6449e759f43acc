"""Made-up finished groups, as a worker would publish them."""

from dataclasses import dataclass, field

import numpy as np
from msgspec.structs import replace

from producers.rollouts.prefixes import find_prefixes
from schemas.events import (
    PLAIN_BATCHING,
    GroupDropped,
    GroupFinished,
    GroupsOpened,
    ModelAnnounced,
    Rollout,
    Sample,
    Span,
)
from schemas.group_payload import SampleArrays, encode_group
from schemas.payload import Extent, Payload, group_bucket
from schemas.routed_experts import MoeLayout

LAYOUT = MoeLayout(num_layers=3, moe_layers=(1, 2), num_experts=16, top_k=2)
VOCAB = 100_000


def model(layout=LAYOUT, batching=PLAIN_BATCHING):
    return ModelAnnounced(layout=layout, vocab_size=VOCAB, max_positions=None, batching=batching)


@dataclass
class FakeSample:
    tokens: np.ndarray
    logprobs: np.ndarray
    spans: list[tuple[int, int]]
    routes: np.ndarray | None
    columns: dict = field(default_factory=dict)

    def arrays(self):
        """With the routes in a piece for each turn."""
        cuts = [end - 1 for _, end in self.spans[:-1]]
        return SampleArrays(
            {"tokens": self.tokens, "logprobs": self.logprobs, **self.columns},
            () if self.routes is None else np.split(self.routes, cuts),
        )


def fake_sample(rng, length, layout=LAYOUT, *, spans=None):
    """Random values. Unless `spans` says otherwise, a prompt of two tokens and one turn."""
    spans = spans or [(2, length)]
    logprobs = np.zeros(length, np.float32)
    for start, end in spans:
        logprobs[start:end] = -0.01 - rng.random(end - start)
    routes = None
    if layout:
        first = rng.integers(layout.num_experts, size=(length - 1, len(layout.moe_layers), 1))
        routes = ((first + np.arange(layout.top_k)) % layout.num_experts).astype(layout.dtype)
    return FakeSample(rng.integers(1, VOCAB, length).astype(np.int32), logprobs, spans, routes)


@dataclass
class FakeGroup:
    number: int
    rollouts: list[tuple[float, list[FakeSample]]]
    """Each a reward and its samples."""
    step: int = 0
    """Of the weights that sampled it."""

    @property
    def samples(self):
        return [sample for _, samples in self.rollouts for sample in samples]

    async def stored(self, store):
        """Its event, once its payload is in `store`."""
        columns, extents = encode_group([sample.arrays() for sample in self.samples])
        return replace(self._event(await store.put(group_bucket(self.number), extents)), columns=columns)

    def unstored(self):
        """Its event, for code that reads no payload."""
        return self._event(Payload(name=f"{group_bucket(self.number)}/{'0' * 32}", extents=[Extent(0, 0, 0)]))

    def _event(self, payload):
        def described(sample):
            return Sample(len(sample.tokens), [Span(*span, f"{self.step}-00000000") for span in sample.spans])

        rollouts = [Rollout(reward, "stop", list(map(described, samples))) for reward, samples in self.rollouts]
        by_tokens, by_routes = find_prefixes([sample.arrays() for sample in self.samples])
        return GroupFinished(
            group=self.number,
            env="fake",
            task=self.number,
            oldest_step=self.step,
            rollouts=rollouts,
            payload=payload,
            token_prefixes=by_tokens,
            route_prefixes=by_routes,
        )


def fake_group(number, *, rewards=(0.0, 1.0), length=6, layout=LAYOUT, step=0):
    """One sample in each rollout. The same arguments give the same group."""
    rng = np.random.default_rng(number)
    return FakeGroup(number, [(reward, [fake_sample(rng, length, layout)]) for reward in rewards], step)


def with_prefix(sample, source, length):
    """Make `sample` begin with the first `length` tokens of `source`, and their routes."""
    sample.tokens[:length] = source.tokens[:length]
    if sample.routes is not None:
        sample.routes[:length] = source.routes[:length]
    return sample


def group_with_prompt(number, rewards, *, prompt, reply, layout=LAYOUT):
    """One sample in each rollout, all with the same prompt."""
    rng, length = np.random.default_rng(number), prompt + reply
    samples = [fake_sample(rng, length, layout, spans=[(prompt, length)]) for _ in rewards]
    rollouts = [
        (reward, [with_prefix(each, samples[0], prompt)]) for reward, each in zip(rewards, samples, strict=True)
    ]
    return FakeGroup(number, rollouts)


def dropped_group(number, reason="env_failed", detail="it broke"):
    return GroupDropped(group=number, env="fake", task=number, reason=reason, detail=detail)


async def publish_groups(service, groups):
    """Open the groups and publish their results. Each is a `FakeGroup` or an event, in ascending order."""
    events = [await group.stored(service.payloads) if isinstance(group, FakeGroup) else group for group in groups]
    await service.log.publish(GroupsOpened(worker="fake", groups=[event.group for event in events]))
    for event in events:
        await service.log.publish(event)
