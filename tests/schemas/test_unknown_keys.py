import re

import pytest

from schemas.config.foreign_keys import ANSWERS, SECTION_ANSWERS, TEACHER_ANSWERS
from schemas.config.loading import load_config
from schemas.config.run import demo_config_path
from schemas.config.unknown_keys import known_keys
from schemas.errors import ConfigError

KNOWN = set(known_keys({"env": {"NAME": {}}, "eval": {"env": {"NAME": {}}}}))


def error_for(*keys):
    with pytest.raises(ConfigError) as raised:
        load_config(demo_config_path(), [f"{key}=1" for key in keys])
    return str(raised.value).removeprefix(f"{demo_config_path()}: ")


def test_every_key_that_an_answer_names_exists():
    answers = {*ANSWERS.values(), *SECTION_ANSWERS.values(), *TEACHER_ANSWERS.values()}
    named = {key for answer in answers for key in re.findall(r"`(.*?)`", answer)}

    assert len(named) > 50
    assert named - KNOWN == set()
    assert [answer for answer in answers if re.search(r"\w\.\w", re.sub(r"`.*?`", "", answer))] == []


def test_no_key_that_exists_is_called_unsupported():
    unsupported = [name for name, answer in ANSWERS.items() if answer.startswith("not supported")]

    assert [name for name in unsupported if any(f".{key}".endswith(f".{name}") for key in KNOWN)] == []


@pytest.mark.parametrize(
    ("key", "hint"),
    [
        ("actor_rollout_ref.rollout.n", "set rollouts.group_size"),
        ("actor_rollout_ref.rollout.val_kwargs.n", "set eval.rollouts"),
        ("actor_rollout_ref.actor.optim.lr", "set trainer.lr"),
        ("actor_rollout_ref.rollout.tensor_model_parallel_size", "set inference.parallel.tensor"),
        ("trainer.tensor-model-parallel-size", "not supported"),
        ("critic.optim.lr", "not supported"),
        ("algorithm.kl_ctrl.kl_coef", "not supported"),
        ("trainer.ppo_mini_batch_size", "set trainer.updates_per_step"),
        ("trainer.ppo_epochs", "not supported"),
        ("trainer.beta", "set trainer.loss.kl_coef"),
        ("trainer.kl_coef", "did you mean trainer.loss.kl_coef?"),
        ("trainer.save_freq", "set checkpoint.every"),
        ("orchestrator.batch_size", "set packer.groups_per_step, which counts tasks"),
        ("orchestrator.group_size", "did you mean rollouts.group_size?"),
        ("orchestrator.eval.group_size", "set eval.rollouts"),
        ("orchestrator.train.sampling.max_completion_tokens", "set sampling.max_tokens"),
        ("reward.reward_kwargs.overlong_buffer_cfg.len", "set env.NAME.overlong_buffer_tokens"),
        ("algorithm.filter_groups.metric", "set env.NAME.signal_metric"),
        ("teacher.base_url", "set teacher.url, without /v1"),
        ("orchestrator.algo.teacher.base_url", "set teacher.url"),
        ("distillation.nnodes", "set teacher.replicas"),
        ("distillation.distillation_loss.loss_mode", "not supported"),
        ("distillation.teacher_models.math.inference.tensor_model_parallel_size", "set teacher.tensor_parallel"),
        ("distillation.teacher_models.math.inference.gpu_memory_utilization", "set gpu_memory_utilization in teacher."),
        ("sampling.min_p", "not supported"),
        ("trainer.loss.kl_tau", "not supported"),
        ("env.reverse.prompt_key", "set env.reverse.prompt_column"),
        ("eval.env.held.label_key", "set eval.env.held.answer_column"),
        ("trainer.warmpu_steps", "did you mean trainer.warmup_steps?"),
        ("rollouts.timeout", "did you mean rollouts.timeout_s?"),
    ],
)
def test_a_key_gets_its_name_here_or_not_supported(key, hint):
    assert error_for(key).startswith(f"unknown key {key} ({hint}")


@pytest.mark.parametrize(
    "key",
    [
        "checkpoint.keep_steps",
        "distillation.distillation_loss.clip_ratio_low",
        "env.reverse.max_steps",
        "env.reverse.temperature",
        "eval.max_new_tokens",
        "eval.max_steps",
        "inference.expert_parallel",
        "packer.min_groups_per_step",
        "sampling.top_n",
        "trainer.min_lr",
        "trainer.name",
        "trainer.timeout_s",
    ],
)
def test_a_key_that_only_looks_like_one_of_ours_gets_no_suggestion(key):
    assert error_for(key) == f"unknown key {key}"


def test_a_misspelt_section_is_named_once_and_a_foreign_one_key_by_key():
    assert error_for("rollout.group_size", "rollout.processes") == "unknown key rollout (did you mean rollouts?)"
    assert error_for("ckpt.interval", "ckpt.keep_last").split("; ") == [
        "unknown key ckpt.interval (set checkpoint.every)",
        "unknown key ckpt.keep_last (set checkpoint.keep)",
    ]
    assert "chat_template_kwargs (set sampling.chat_template_args)" in error_for("sampling.chat_template_kwargs.think")
