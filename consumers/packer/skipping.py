"""Which of an update's samples are run, for a loss that gives a sample without an advantage no gradient."""

from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from consumers.packer.advantages import Advantage
from consumers.packer.turn_credit import turn_advantages
from schemas.events import AcceptedGroup, Batching, GroupFinished, SettingChange

_TERMS_OF_EVERY_SAMPLE = {"trainer.loss.entropy_bonus", "trainer.loss.kl_coef", "trainer.loss.distill_coef"}


def batching_for(changes: Iterable[SettingChange], announced: Batching) -> Batching:
    """Adapt the trainer's batching to a step's `changes`. They may add a term that gives every sample a gradient."""
    has_term = any(change.key in _TERMS_OF_EVERY_SAMPLE and change.value for change in changes)
    return replace(announced, skips_zero_advantages=False) if has_term else announced


def samples_to_run(
    groups: Sequence[GroupFinished], taken: Sequence[AcceptedGroup], advantage: Advantage, *, is_on_policy: bool
) -> list[set[int]]:
    """Return, for each of an update's groups, the numbers of the samples that the trainer is to run.

    They are those with an advantage, and a few more to compare the engines with the trainer. An engine that serves the
    wrong model tends to give a whole group the same reward, so in a step without lag, where that comparison can stop
    the run, every group keeps a sample. Any other update keeps one at least, so that it has metrics.
    """
    pairs = zip(groups, taken, strict=True)
    kept = [_with_an_advantage(group, accepted.advantages, advantage) for group, accepted in pairs]
    keeps_any = any(kept)
    for group, samples in zip(groups, kept, strict=True):
        if not samples and (is_on_policy or not keeps_any):
            samples.update(_samples_of(group, [True] * len(group.rollouts))[:1])
            keeps_any = keeps_any or bool(samples)
    if not keeps_any:  # Every rollout is masked.
        kept[0].add(0)
    return kept


def _with_an_advantage(group: GroupFinished, advantages: Sequence[float], advantage: Advantage) -> set[int]:
    has_one = [each != 0 for each in advantages]
    if group.turn_returns:
        by_turn = turn_advantages(group, advantage)
        has_one = [whole or bool(turns.any()) for whole, turns in zip(has_one, by_turn, strict=True)]
    return set(_samples_of(group, has_one))


def _samples_of(group: GroupFinished, chosen: Sequence[bool]) -> list[int]:
    """The numbers of the samples of the chosen rollouts, but for masked ones, which have no token in the loss."""
    rollouts = [index for index, rollout in enumerate(group.rollouts) for _ in rollout.samples]
    masked = set(group.masked)
    return [number for number, rollout in enumerate(rollouts) if chosen[rollout] and rollout not in masked]
