"""The loop of `rollbus rescore`: read a window of groups, score it, compare, and add up."""

import asyncio
import gc
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterable, Iterator
from contextlib import aclosing, asynccontextmanager
from dataclasses import dataclass

from bus.recording.history import History
from bus.recording.segments import Damaged
from consumers.packer.checks import NO_SIGNAL
from deploy.rescoring.comparing import Comparer
from deploy.rescoring.environments import Environments
from deploy.rescoring.findings import Findings
from deploy.rescoring.recorded_groups import RecordedGroup, recorded_groups
from deploy.rescoring.repeatability import FirstScore, Sample, check_repeats
from deploy.rescoring.request import Request
from deploy.rescoring.scoring import Failed, GroupScorer, Score, Scored, Unscored
from schemas.errors import RunError
from schemas.events import GroupFinished
from schemas.runtime.tasks import background

_DROPS_FOR_A_SCORE = {NO_SIGNAL, "reward_failed", "reward_timeout", "reward_invalid", "env_failed", "advantage_failed"}
"""The reasons of the dropped groups that another reward could bring back."""
_WINDOWS = 2
"""One window is read while the reward's processes work on another."""
_WINDOW_ROLLOUTS = 1024
_WINDOW_TOKENS = 300_000
_COLLECT_EVERY_S = 1

Progress = Callable[[int, int], None]
"""Is told the step that has been reached, and the rollouts so far."""


@dataclass(frozen=True)
class Rescored:
    findings: Findings
    steps: range
    refused: dict[str, str]
    """Why each environment that was not named could not be rescored."""
    damage: str
    """The problem of a damaged record at which reading ended, or empty."""


def choose_steps(history: History, first: int | None, last: int | None) -> range:
    """The steps to score. Without `last`, they include the one that is being filled, which has only drops."""
    committed = history.recording.committed_step()
    if max(first or 0, last or 0) > committed:
        held = f"steps 1 to {committed}" if committed else "no step yet"
        raise RunError(f"the recording has no step {max(first or 0, last or 0)}; it has {held}")
    return range(first or 1, (last or committed + 1) + 1)


async def rescore(history: History, request: Request, steps: range, examples: int, progress: Progress) -> Rescored:
    """Score the groups of `steps` again. Raises `ConfigError` for an environment that cannot be rescored."""
    comparer, findings, sample, damage = Comparer(request), Findings(examples), Sample(), list[str]()
    envs = Environments(request)
    scorer = GroupScorer(history, request.config, envs)
    async with envs, _collecting_garbage_by_the_clock():
        # With another advantage, an environment that cannot be rescored has its recorded rewards compared.
        wanted = set(request.envs) if request.changes_packer else set(envs.present)
        groups = _wanted_groups(history, steps, wanted, findings, damage)
        rollouts, is_checked = 0, False
        async with aclosing(_scored_windows(scorer, _windows(groups, request))) as windows:
            async for window, scores in windows:
                for group, score in zip(window, scores, strict=True):
                    _add(findings, comparer, group, score)
                    sample.offer(group, score)
                    rollouts += len(score.shaped.rewards) if isinstance(score, Scored) else 0
                progress(window[-1].step, rollouts)
                if not is_checked and sample.scores:  # A random reward is refused before the long part.
                    await _score_again(scorer, request, sample.scores)
                    is_checked = True
        await envs.restart_reward_processes()
        await _score_again(scorer, request, [*sample.scores, *findings.evidence])
    return Rescored(findings, steps, envs.refused, "".join(damage))


@asynccontextmanager
async def _collecting_garbage_by_the_clock() -> AsyncIterator[None]:
    """Left to itself, Python's collector walks each window's rollouts over and over, which doubles the time."""

    async def collect() -> None:
        while True:
            await asyncio.sleep(_COLLECT_EVERY_S)
            gc.collect()

    gc.disable()
    gc.freeze()  # The modules and the tasks, which stay.
    try:
        async with background(collect()):
            yield
    finally:
        gc.unfreeze()
        gc.enable()


def _wanted_groups(
    history: History, steps: range, envs: set[str], findings: Findings, damage: list[str]
) -> Iterator[RecordedGroup]:
    try:
        for group in recorded_groups(history, steps[0], steps[-1]):
            if group.drop_reason and group.drop_reason not in _DROPS_FOR_A_SCORE:
                continue
            if group.result.env in envs:
                yield group
            else:
                findings.left_out[group.result.env] += 1
    except Damaged as error:
        damage.append(str(error))


def _windows(groups: Iterable[RecordedGroup], request: Request) -> Iterator[list[RecordedGroup]]:
    """Cut `groups` into windows of bounded memory, which ask no more of an async reward at once than a worker may."""
    most_groups = max(request.config.rollouts.max_groups_in_flight // _WINDOWS, 1)
    window: list[RecordedGroup] = []
    rollouts = tokens = 0
    for group in groups:
        window.append(group)
        if isinstance(result := group.result, GroupFinished):
            rollouts += len(result.rollouts)
            # Each turn holds its own copy of all that came before it.
            tokens += sum([each.length * len(each.sampled) for rollout in result.rollouts for each in rollout.samples])
        elif result.payload:
            tokens += result.payload.size
        if len(window) >= most_groups or rollouts >= _WINDOW_ROLLOUTS or tokens >= _WINDOW_TOKENS:
            yield window
            window, rollouts, tokens = [], 0, 0
    if window:
        yield window


async def _scored_windows(
    scorer: GroupScorer, windows: Iterable[list[RecordedGroup]]
) -> AsyncGenerator[tuple[list[RecordedGroup], list[Score]], None]:
    running: deque[tuple[list[RecordedGroup], asyncio.Task[list[Score]]]] = deque()
    try:
        for window in windows:
            running.append((window, asyncio.create_task(scorer.score(window))))
            if len(running) == _WINDOWS:
                oldest, scores = running.popleft()
                yield oldest, await scores
        while running:
            oldest, scores = running.popleft()
            yield oldest, await scores
    finally:
        for _, task in running:
            task.cancel()
        await asyncio.gather(*(task for _, task in running), return_exceptions=True)


def _add(findings: Findings, comparer: Comparer, group: RecordedGroup, score: Score) -> None:
    if isinstance(score, Unscored):
        findings.add_unscored(group, score)
    elif isinstance(score, Failed):
        findings.add_failed(group, score)
    elif isinstance(comparison := comparer.compare(group, score), Failed):
        findings.add_failed(group, comparison)
    else:
        findings.add_scored(group, score, comparison)


async def _score_again(scorer: GroupScorer, request: Request, firsts: list[FirstScore]) -> None:
    """Score groups once more, in the opposite order. Raises `ConfigError` if a reward differs."""
    by_group = {id(first.group): first for first in firsts}
    for window in _windows((first.group for first in by_group.values()), request):
        for group, score in zip(window, await scorer.score(window, backwards=True), strict=True):
            check_repeats(by_group[id(group)], score)
