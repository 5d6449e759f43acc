"""Adding up what changes, in memory that does not grow with the number of groups."""

import heapq
from collections import Counter, defaultdict
from dataclasses import dataclass, field

from deploy.rescoring.comparing import Comparison
from deploy.rescoring.recorded_groups import RecordedGroup
from deploy.rescoring.repeatability import FirstScore
from deploy.rescoring.scoring import Failed, Scored, Unscored
from schemas.events import GroupFinished

_FAILURES_SHOWN = 3
_FIRST_CHANGES_KEPT = 64
"""If a reward varies only now and then, its noise makes the first changes. So those are the ones to score again."""


@dataclass(slots=True)
class Counts:
    """Of one environment or one step. The first figures are over the groups that have old and new rewards."""

    groups: int = 0
    rollouts: int = 0
    rewards_changed: int = 0
    advantages_changed: int = 0
    old_reward_sum: float = 0.0
    new_reward_sum: float = 0.0
    trained_now_failed: int = 0
    trained_now_no_signal: int = 0
    dropped_now_counted: int = 0


@dataclass(slots=True)
class Stretch:
    """Groups that have something in common, and the first one's particulars."""

    first_step: int
    last_step: int
    detail: str
    groups: int = 0


@dataclass(frozen=True, slots=True)
class Example:
    group: RecordedGroup
    rollout: int
    scored: Scored
    comparison: Comparison


@dataclass
class Findings:
    """Groups must be added in the order of their steps."""

    examples_wanted: int
    by_env: defaultdict[str, Counts] = field(default_factory=lambda: defaultdict(Counts))
    by_step: defaultdict[int, Counts] = field(default_factory=lambda: defaultdict(Counts))
    first_step: int | None = None
    first_changes: list[FirstScore] = field(default_factory=list)
    """The first groups that would have trained differently, but for those whose reward now fails."""
    first_other_reward: RecordedGroup | None = None
    first_revived_step: int | None = None
    """The first step with a group that a worker gave up, and that would now count."""
    dropped: defaultdict[str, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))
    """By the reason of their drop, how many groups have each new verdict."""
    failures: Counter[str] = field(default_factory=Counter)
    """By reason, the groups that had rewards and now fail."""
    failure_examples: list[tuple[RecordedGroup, Failed]] = field(default_factory=list)
    unscored: dict[str, Stretch] = field(default_factory=dict)
    """By why they could not be scored, the groups that had rewards."""
    earlier_tasks: dict[str, Stretch] = field(default_factory=dict)
    """By environment, the groups that were scored with the tasks of an earlier config."""
    left_out: Counter[str] = field(default_factory=Counter)
    _largest: list[tuple[tuple[float, float, int], int, Example]] = field(default_factory=list)
    _offered: int = 0

    @property
    def first_reward_step(self) -> int | None:
        return self.first_other_reward.step if self.first_other_reward else None

    @property
    def examples(self) -> list[Example]:
        return [example for *_, example in sorted(self._largest, reverse=True)]

    @property
    def evidence(self) -> list[FirstScore]:
        """The scores on which the report rests most: the first changes of training, and the examples."""
        shown = [FirstScore(example.group, example.scored.shaped.rewards) for example in self.examples]
        return [*self.first_changes, *shown]

    def add_unscored(self, group: RecordedGroup, unscored: Unscored) -> None:
        if group.drop_reason:
            self.dropped[group.drop_reason]["unknown"] += 1
        if isinstance(group.result, GroupFinished) or unscored.why == "other_task":
            _extend(self.unscored, unscored.why, group.step, unscored.detail)

    def add_failed(self, group: RecordedGroup, failed: Failed) -> None:
        if group.drop_reason:
            self.dropped[group.drop_reason]["fails"] += 1
        if not isinstance(group.result, GroupFinished):
            return
        self.failures[failed.reason] += 1
        if self.failures[failed.reason] <= min(_FAILURES_SHOWN, self.examples_wanted):
            self.failure_examples.append((group, failed))
        if group.advantages is not None:
            self.first_step = self.first_step or group.step
            for counts in self._counts(group):
                counts.trained_now_failed += 1

    def add_scored(self, group: RecordedGroup, scored: Scored, comparison: Comparison) -> None:
        if scored.has_earlier_tasks:
            _extend(self.earlier_tasks, group.result.env, group.step, "")
        if isinstance(group.result, GroupFinished):
            self._add_rewards(group, group.result, scored, comparison)
        if group.drop_reason:
            self.dropped[group.drop_reason][comparison.verdict] += 1
            if comparison.verdict == "counts":
                for counts in self._counts(group):
                    counts.dropped_now_counted += 1
                if isinstance(group.result, GroupFinished):  # Its scores alone kept it out of its step.
                    self._add_change(group, scored)
                else:  # It may have failed by chance, as when a judge timed out.
                    self.first_revived_step = self.first_revived_step or group.step
        elif comparison.changed_advantages or comparison.verdict == "no_signal":
            self._add_change(group, scored)
            for counts in self._counts(group):
                counts.trained_now_no_signal += int(comparison.verdict == "no_signal")

    def _add_change(self, group: RecordedGroup, scored: Scored) -> None:
        self.first_step = self.first_step or group.step
        if len(self.first_changes) < _FIRST_CHANGES_KEPT:
            self.first_changes.append(FirstScore(group, scored.shaped.rewards))

    def _counts(self, group: RecordedGroup) -> tuple[Counts, Counts]:
        return self.by_env[group.result.env], self.by_step[group.step]

    def _add_rewards(self, group: RecordedGroup, old: GroupFinished, scored: Scored, comparison: Comparison) -> None:
        old_sum, new_sum = sum([rollout.reward for rollout in old.rollouts]), sum(scored.shaped.rewards)
        for counts in self._counts(group):
            counts.groups += 1
            counts.rollouts += len(old.rollouts)
            counts.rewards_changed += len(comparison.changed_rewards)
            counts.advantages_changed += len(comparison.changed_advantages)
            counts.old_reward_sum += old_sum
            counts.new_reward_sum += new_sum
        if comparison.changed_rewards:
            self.first_other_reward = self.first_other_reward or group
        if changed := comparison.changed_rewards or comparison.changed_advantages:
            self._offer_example(group, old, scored, comparison, changed)

    def _offer_example(
        self, group: RecordedGroup, old: GroupFinished, scored: Scored, comparison: Comparison, changed: list[int]
    ) -> None:
        """Offer the group's largest change. Changes of reward go by size, then by that of the advantage, then by age."""

        def size(index: int) -> tuple[float, float]:
            was = group.advantages[index] if group.advantages else 0.0
            now = comparison.advantages[index] if comparison.advantages else 0.0
            return abs(scored.shaped.rewards[index] - old.rollouts[index].reward), abs(now - was)

        rollout = max(changed, key=size)
        self._offered += 1
        entry = (*size(rollout), -group.step), -self._offered, Example(group, rollout, scored, comparison)
        if len(self._largest) < self.examples_wanted:
            heapq.heappush(self._largest, entry)
        else:
            heapq.heappushpop(self._largest, entry)


def _extend(stretches: dict[str, Stretch], key: str, step: int, detail: str) -> None:
    stretch = stretches.setdefault(key, Stretch(step, step, detail))
    stretch.last_step = step
    stretch.groups += 1
