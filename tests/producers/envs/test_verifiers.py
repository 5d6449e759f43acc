"""An environment written for verifiers, played in process."""

from pathlib import Path

from producers.envs.loading import load_environment
from schemas.config.rollouts import EnvConfig, RolloutsConfig


async def test_a_rubrics_rewards_are_reported_as_parts(play):
    settings = EnvConfig(type="verifiers", name=str(Path(__file__).with_name("repeated_digit.py")))

    async with load_environment("env.mine", settings, RolloutsConfig(), 0) as env:
        event, _ = await play(lambda _, chat: env.rollout(env.tasks[0], chat))

    assert event.rollouts[0].reward == 1
    assert event.metrics == {"repeated": [1], "turns": [2]}
