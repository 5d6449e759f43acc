import copy
import math
from dataclasses import replace

import pytest
import torch

from schemas.errors import ConfigError
from schemas.model.moe_blocks import capture_routes
from tests.consumers.trainer.training import (
    EXPERTS,
    PROMPT,
    accumulate_gradient,
    assert_identical,
    learner_for,
    model_for,
    numbered_step,
    padding,
    run_config,
    sample,
    step_of,
    write_model,
)

SAMPLES = [sample(length, seed=length) for length in (4, 11, 7)]


def gradients_of(model):
    return {name: parameter.grad for name, parameter in model.named_parameters()}


def accumulate(step, config):
    model = model_for(config)
    return accumulate_gradient(learner_for(model, config), step), gradients_of(model)


def assert_same_gradients(actual, expected):
    for name, gradient in expected.items():
        assert (actual[name] - gradient).norm() <= 1e-5 * gradient.norm(), name


def as_sampled(model, each, temperature=1.0):
    """`each`, with the log-probabilities and routes that `model` itself gives it."""
    with torch.no_grad(), capture_routes(model) as capture:
        logits = model(each["tokens"][None]).logits[0]
        routes = capture.take()
    logprobs = torch.distributions.Categorical(logits=logits[:-1] / temperature).log_prob(each["tokens"][1:])
    return each | {"logprobs": torch.cat([torch.zeros(1), logprobs]), "routes": routes.long()}


def test_a_steps_gradient_is_that_of_the_mean_over_its_tokens_computed_sample_by_sample(tmp_path):
    config = run_config(write_model(tmp_path, "llama"), temperature=2, loss={"entropy_bonus": 0.1})
    model = model_for(config)
    losses = []
    for each in SAMPLES:
        logits = model(each["tokens"][None]).logits[0]
        for t in range(PROMPT, len(logits)):
            policy = torch.distributions.Categorical(logits=logits[t - 1] / 2)
            ratio = (policy.log_prob(each["tokens"][t]) - each["logprobs"][t]).exp()
            advantage = each["advantages"][t]
            held = ratio.clamp(max=1.2) if advantage > 0 else ratio.clamp(0.8, 3)
            losses.append(-held * advantage - 0.1 * policy.entropy())
    expected = torch.stack(losses).mean()
    expected.backward()

    metrics, gradients = accumulate(step_of(SAMPLES[:2], SAMPLES[2:], routes=False), config)

    assert metrics["loss"] == pytest.approx(expected.item(), rel=1e-5)
    assert metrics["route_disagreement"] == 0
    assert_same_gradients(gradients, gradients_of(model))


@pytest.mark.parametrize(
    ("micro_batches", "settings"),
    [
        pytest.param([SAMPLES], {}, id="packed"),
        pytest.param([[*SAMPLES, padding(6)]], {}, id="padded"),
        pytest.param([SAMPLES[:1], [padding(8)], SAMPLES[1:]], {}, id="with a filler"),
        pytest.param([SAMPLES[:1], SAMPLES[1:]], {"activation_checkpointing": True}, id="checkpointed"),
    ],
)
def test_the_layout_of_a_step_changes_neither_its_gradient_nor_its_metrics(micro_batches, settings):
    expected_metrics, expected = accumulate(step_of(*([each] for each in SAMPLES)), run_config())

    metrics, gradients = accumulate(step_of(*micro_batches), run_config(**settings))

    assert all(gradient.any() for gradient in expected.values())
    assert_same_gradients(gradients, expected)
    assert metrics == pytest.approx(expected_metrics, rel=1e-5)


def test_samples_of_nearly_one_length_get_a_row_each_and_the_same_gradient():
    config, samples = run_config(attention="sdpa"), [sample(length, seed) for seed, length in enumerate((7, 6, 7))]
    expected_metrics, expected = accumulate(step_of([*samples, padding(2)]), config)
    model = model_for(config)
    learner, shapes = learner_for(model, config), []
    model.get_input_embeddings().register_forward_pre_hook(lambda module, args: shapes.append(args[0].shape))

    metrics = accumulate_gradient(learner, step_of(samples))

    assert shapes == [(3, 7)]
    assert_same_gradients(gradients_of(model), expected)
    assert metrics == pytest.approx(expected_metrics, rel=1e-5)


@pytest.mark.parametrize("replay", [True, False])
def test_other_routes_change_the_policy_only_under_replay_and_are_counted_either_way(tmp_path, replay):
    granite = write_model(tmp_path, "granitemoe", num_local_experts=EXPERTS, num_experts_per_tok=2, logits_scaling=6.0)
    config = run_config(granite, temperature=0.7, replay_routes=replay)
    model = model_for(config)
    own = as_sampled(model, SAMPLES[1], temperature=0.7)
    other = copy.deepcopy(own)
    other["routes"][2:5, -1] = (other["routes"][2:5, -1] + 1) % EXPERTS
    learner = learner_for(model, config)

    agreeing = accumulate_gradient(learner, step_of([own, padding(5)]))
    differing = accumulate_gradient(learner, step_of([other, padding(5)]))

    assert agreeing["mismatch_kl"] < 1e-9
    assert agreeing["route_disagreement"] == 0
    assert (differing["mismatch_kl"] > 1e-6) == replay
    assert differing["route_disagreement"] == pytest.approx(3 / (10 * 2))


def test_a_step_with_nothing_to_learn_from_reports_zeros():
    config = run_config()

    metrics = learner_for(model_for(config), config).train_on(step_of([padding(8)]))

    assert (metrics["loss"], metrics["grad_norm"], metrics["update_skipped"]) == (0, 0, 0)


def test_a_non_finite_gradient_is_reported_with_its_step_and_changes_no_weight(caplog):
    config = run_config()
    model = model_for(config)
    learner = learner_for(model, config)
    before = copy.deepcopy(model.state_dict())
    poisoned = SAMPLES[0] | {"advantages": torch.full((4,), math.nan)}

    metrics = learner.train_on(step_of([poisoned], SAMPLES[1:], number=2))

    assert metrics["update_skipped"] == 1
    assert "step 2" in caplog.text
    assert_identical(model.state_dict(), before)
    assert learner.train_on(numbered_step(3))["update_skipped"] == 0


@pytest.mark.parametrize("activation_checkpointing", [False, True])
def test_only_the_named_parameters_train(activation_checkpointing):
    config = run_config(
        dtype="bfloat16",
        train_only=["*.q_proj.*", "*.mlp.gate.weight"],
        weight_decay=0.5,
        activation_checkpointing=activation_checkpointing,
    )
    model = model_for(config)
    before = copy.deepcopy(model.state_dict())
    learner = learner_for(model, config)

    learner.train_on(numbered_step(1))

    changed = {name for name, tensor in model.state_dict().items() if not torch.equal(tensor, before[name])}
    assert changed == {f"model.layers.{layer}.self_attn.q_proj.weight" for layer in (0, 1, 2)} | {
        f"model.layers.{layer}.mlp.gate.weight" for layer in (1, 2)
    }
    assert learner.optimizer.moments().keys() == changed
    assert all(moments["exp_avg"].any() for moments in learner.optimizer.moments().values())


@pytest.mark.parametrize(
    "settings",
    [
        {"attention": "eager", "experts": "eager"},
        {"experts": "batched_mm", "compile": True, "activation_checkpointing": True},
    ],
)
def test_kernels_and_compiling_change_no_gradient(settings):
    step = step_of(SAMPLES)
    with torch.compiler.set_stance(force_backend="aot_eager"):
        _, gradients = accumulate(step, run_config(**settings))

    assert_same_gradients(gradients, accumulate(step, run_config())[1])


def test_a_loss_may_be_the_users_own_and_must_give_a_value_for_each_token(tmp_path):
    (tmp_path / "mine.py").write_text(
        "from consumers.trainer.losses import grpo\n"
        "def scaled(tokens, config): return config.args['by'] * grpo(tokens, config)\n"
        "def summed(tokens, config): return grpo(tokens, config).sum()\n"
    )
    step = step_of(SAMPLES)

    metrics, _ = accumulate(step, run_config(loss={"type": f"{tmp_path}/mine.py:scaled", "args": {"by": 3}}))

    assert metrics["loss"] == pytest.approx(3 * accumulate(step, run_config())[0]["loss"])
    with pytest.raises(ConfigError, match="one value for each token"):
        accumulate(step, run_config(loss={"type": f"{tmp_path}/mine.py:summed"}))


def test_the_rollout_with_the_token_furthest_from_the_sampler_is_named():
    spoilt = SAMPLES[1] | {"logprobs": SAMPLES[1]["logprobs"] - 20 * (torch.arange(11) == 6)}
    step = step_of([SAMPLES[0], spoilt, SAMPLES[2]])
    step.micro_batches[0] = replace(step.micro_batches[0], origins=[(7, 0), (40, 3), (41, 1)])

    metrics, _ = accumulate(step, run_config())

    assert (metrics["worst_group"], metrics["worst_rollout"]) == (40, 3)
    assert metrics["worst_log_ratio"] == pytest.approx(20, abs=2)
