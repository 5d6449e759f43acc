"""A step that a real packer has planned for the learner trains as the same step does with every token run."""

import numpy as np
import pytest

from consumers.packer.service import pack
from consumers.trainer.client.batches import MicroBatch, Step
from consumers.trainer.client.gathering import gather_batches
from schemas.config.trainer import LOSSES, TrainerConfig
from schemas.routed_experts import MoeLayout
from schemas.runtime.tasks import background
from tests import groups as fake
from tests.consumers.trainer.test_learner import assert_same_gradients, gradients_of
from tests.consumers.trainer.training import (
    EXPERTS,
    TOP_K,
    VOCAB,
    accumulate_gradient,
    assert_identical,
    learner_for,
    model_for,
    run_config,
)
from tests.waiting import eventually

LAYOUT = MoeLayout(num_layers=3, moe_layers=(1, 2), num_experts=EXPERTS, top_k=TOP_K)
PROMPT, REPLY = 12, 4
PLAIN = {"share_prefixes": False, "skip_zero_advantages": False}
MIXED = [[1.0, 1.0, 1.0], [0.0, 0.5, 1.0], [0.0, 0.0, 1.0]]


def groups_with(rewards):
    groups = [
        fake.group_with_prompt(number, each, prompt=PROMPT, reply=REPLY, layout=LAYOUT)
        for number, each in enumerate(rewards)
    ]
    for sample in (sample for group in groups for sample in group.samples):
        sample.tokens %= VOCAB
        sample.logprobs[PROMPT:] -= np.float32(2)
    return groups


@pytest.fixture
def steps_for(joined):
    """Commit one step of groups with these rewards, and return it as it is built for each learner."""

    async def steps_for(rewards, *learners):
        steps, settings = [], ["packer.advantage=mean", "packer.max_tokens=32", "packer.pad_multiple=1"]
        async with joined(f"packer.groups_per_step={len(rewards)}", *settings) as service:
            await fake.publish_groups(service, groups_with(rewards))
            async with background(pack(service, service.config)):
                for batching in (learner.batching for learner in learners):
                    await service.log.publish(fake.model(LAYOUT, batching))
                    await eventually(lambda batching=batching: service.ledger.built_for(1, batching, 1, 0))
                    built = service.ledger.built[1, 1, 0]
                    batches = map(MicroBatch.from_arrays, await gather_batches(service.payloads, built.payload))
                    steps.append(Step(1, built.loss_tokens, built.rollouts, list(batches)))
        return steps

    return steps_for


def pair_for(**settings):
    """A model and its learner with sharing and skipping, and the same without."""
    configs = run_config(**settings), run_config(**settings, **PLAIN)
    models = [model_for(config) for config in configs]
    return models, [learner_for(model, config) for model, config in zip(models, configs, strict=True)]


async def test_sharing_and_skipping_change_neither_the_gradient_nor_the_loss(steps_for):
    step, plain_step = await steps_for(MIXED, *pair_for()[1])
    losses = [{"type": name} for name in LOSSES] + [{"aggregation": each} for each in ("sample_mean", "constant")]

    assert [sum(len(batch.origins) for batch in each.micro_batches) for each in (step, plain_step)] == [6, 9]
    for loss in losses:
        (model, plain_model), (learner, plain) = pair_for(loss=loss, activation_checkpointing=True)

        metrics, expected = accumulate_gradient(learner, step), accumulate_gradient(plain, plain_step)

        assert all(gradient.any() for gradient in gradients_of(plain_model).values())
        assert_same_gradients(gradients_of(model), gradients_of(plain_model))
        for name in "loss", "clip_fraction":
            assert metrics[name] == pytest.approx(expected[name], rel=1e-5), loss
        # A mean over all the step's tokens would be a third too low.
        assert metrics["entropy"] == pytest.approx(expected["entropy"], rel=0.02)
    # A sample's last token predicts nothing. Each of the three groups has its prompt computed once.
    assert plain.usage.end_step()["computed_tokens"] == 9 * (PROMPT + REPLY - 1)
    assert learner.usage.end_step()["computed_tokens"] == 3 * PROMPT + 6 * (REPLY - 1)


async def test_a_step_without_any_advantage_moves_the_weights_as_before_and_still_measures_the_mismatch(steps_for):
    models, learners = pair_for(weight_decay=0.1)
    before = {name: weight.clone() for name, weight in models[0].state_dict().items()}
    step, plain_step = await steps_for([[1.0, 1.0], [0.0, 0.0]], *learners)

    metrics, expected = learners[0].train_on(step), learners[1].train_on(plain_step)

    assert (metrics["grad_norm"], metrics["loss"]) == (expected["grad_norm"], expected["loss"]) == (0, 0)
    assert_identical(models[0].state_dict(), models[1].state_dict())
    assert not models[0].lm_head.weight.equal(before["lm_head.weight"])
    assert metrics["route_disagreement"] > 0.5, "the routes are random, which is what the guard is to notice"
    assert metrics["mismatch_kl"] > 0


def own_loss(tokens, config):
    return -tokens.logprobs


@pytest.mark.parametrize(
    "loss", [{"kl_coef": 0.1}, {"distill_coef": 0.1}, {"entropy_bonus": 0.1}, {"type": f"{__name__}:own_loss"}]
)
def test_nothing_is_skipped_if_the_loss_may_have_a_term_without_the_advantage(loss):
    config = run_config()
    config = config.model_copy(update={"trainer": TrainerConfig(loss=loss)})

    assert not learner_for(model_for(config), config).batching.skips_zero_advantages
