"""What a packer should commit next, as a pure function of the ledger."""

from collections import Counter, deque
from collections.abc import Mapping, Sequence

from bus.ledger import Ledger
from consumers.packer.plan import plan_step
from schemas.config.rollouts import RolloutsConfig
from schemas.config.run import RunConfig
from schemas.errors import RunError
from schemas.events import Books, Decision, Drop, DropsCommitted, GroupFinished, RankPlan, StepCommitted, Taken

_ATTENTION_BREAK_EVEN_TOKENS = 15_000
"""The length at which attention costs as much as the rest of a typical large MoE."""
_DROPS_IN_A_DECISION = 512
"""With their details they must fit in one event."""


def decide(ledger: Ledger, verdicts: Mapping[int, Taken | Drop], config: RunConfig) -> Decision | None:
    """`verdicts` has the result of the checks for finished groups."""
    step, size = ledger.books.step + 1, config.packer.groups_per_step
    if step > config.max_steps:
        return None
    fresh: list[tuple[int, int, Taken]] = []
    rejected = []
    for number, verdict in verdicts.items():
        if (group := ledger.finished.get(number)) is None:
            continue
        if isinstance(verdict, Drop):
            rejected.append(verdict)
        elif (lag := step - 1 - group.oldest_step) > config.packer.max_policy_lag:
            rejected.append(Drop(number, "stale", f"{lag} steps behind at step {step}"))
        else:
            fresh.append((-lag, number, verdict))
    drops = [*rejected, *(Drop(group.group, group.reason, group.detail[:500]) for group in ledger.failed.values())]
    if len(fresh) >= size and len(drops) <= _DROPS_IN_A_DECISION:
        taken = [verdict for _, _, verdict in sorted(fresh, key=lambda entry: entry[:2])[:size]]  # Oldest first.
        plan = plan_ranks([ledger.finished[group.group] for group in taken], config)
        return StepCommitted(taken=taken, drops=drops, plan=plan, books=_books(ledger, taken, drops))
    # A group that a worker dropped has freed its slot already, so those may wait to be listed.
    if rejected or len(drops) >= min(size, _DROPS_IN_A_DECISION):
        drops = drops[:_DROPS_IN_A_DECISION]
        return DropsCommitted(drops=drops, books=_books(ledger, [], drops))
    return None


def plan_ranks(groups: Sequence[GroupFinished], config: RunConfig) -> RankPlan:
    max_tokens = config.packer.max_tokens
    lengths = [min(sample.length, max_tokens) for group in groups for sample in group.samples()]
    ranks = plan_step(lengths, max_tokens=max_tokens, ranks=config.trainer.ranks, cost=_cost)
    return RankPlan(max_tokens=max_tokens, ranks=ranks)


def _cost(length: int) -> float:
    return length * (1 + length / _ATTENTION_BREAK_EVEN_TOKENS)


def _books(ledger: Ledger, taken: list[Taken], drops: list[Drop]) -> Books:
    settled = {group.group for group in taken} | {drop.group for drop in drops}
    return Books(
        step=ledger.books.step + bool(taken),
        opened=ledger.opened,
        trained=ledger.books.trained + len(taken),
        dropped=dict(Counter(ledger.books.dropped) + Counter(drop.reason for drop in drops)),
        pending=sorted({*ledger.running, *ledger.finished, *ledger.failed} - settled),
    )


class DropWatch:
    """Stops a run that drops too much: it would hold its GPUs and train on little, or on a biased rest."""

    def __init__(self, config: RolloutsConfig) -> None:
        self._config = config
        self._latest: deque[Drop | None] = deque(maxlen=config.drop_window)

    def note(self, decision: Decision) -> None:
        outcomes: list[Drop | None] = [*decision.drops]
        if isinstance(decision, StepCommitted):
            outcomes += [None] * len(decision.taken)
        # A decision larger than the window is thinned evenly, which keeps its shares.
        self._latest.extend(outcomes[:: -(-len(outcomes) // self._config.drop_window) or 1])

    def check(self) -> None:
        drops = [drop for drop in self._latest if drop]
        self._check([drop for drop in drops if drop.reason == "bad_routes"], "max_routing_drop_fraction")
        self._check(drops, "max_drop_fraction")

    def _check(self, drops: list[Drop], key: str) -> None:
        if len(drops) < getattr(self._config, key) * self._config.drop_window:
            return
        reasons = Counter(drop.reason for drop in drops).most_common()
        example = next(drop for drop in reversed(drops) if drop.reason == reasons[0][0])
        counts = ", ".join(f"{count} {reason}" for reason, count in reasons)
        raise RunError(
            f"{len(drops)} of the last {len(self._latest)} groups were dropped ({counts}), which reaches "
            f"rollouts.{key}. Group {example.group}: {example.detail}"
        )
