"""The tiny model, the tasks and the config with which the trial goes through a user's shape."""

import json
import math
import random
import shutil
from pathlib import Path
from typing import Any

from producers.vllm.arguments import users_arguments
from schemas.config.model import TINY_MODEL, ModelConfig
from schemas.config.run import RunConfig

STEPS = 4
MAX_MISMATCH_KL = 0.02
"""Between what rounding gives, and what an engine gives that has missed one update."""
_VOCABULARY = 1024
_POSITIONS = 1024
_PROMPT_TOKENS = 70
"""Several blocks of KV, so that under prefill/decode there are some to transfer."""
_STEP_SIZE = 1.0
"""The learning rate times the model's width. Adam then changes the logits about equally at every width."""
_ARGUMENTS_FOR_ONE_MODEL = (
    "chat_template",
    "code_revision",
    "enable_auto_tool_choice",
    "hf_config_path",
    "hf_overrides",
    "language_model_only",
    "limit_mm_per_prompt",
    "mamba",
    "mm_",
    "reasoning",
    "revision",
    "speculative",
    "tokenizer",
    "tool_",
)
"""Prefixes of the vLLM arguments that describe the user's model, and so do not suit the tiny one."""


def model_settings(config: RunConfig, *, on_gpu: bool) -> dict[str, Any]:
    """Return the `config.json` of a small Qwen3-MoE that divides by the run's parallel sizes.

    The head size and the widths are ones that vLLM's GPU kernels take. It has enough KV a token that a cache which fills
    a GPU has no more blocks than a real model's, so vLLM can size its memory as it will in the run.
    """
    parallel = config.inference.parallel
    group = parallel.tensor * parallel.data  # vLLM shares each MoE layer among these GPUs, by experts or by slices.
    heads = math.lcm(8 * parallel.tensor, 2 * config.trainer.context_parallel)
    return {
        "architectures": ["Qwen3MoeForCausalLM"],
        "model_type": "qwen3_moe",
        "dtype": config.model.dtype,
        "vocab_size": _VOCABULARY,
        "hidden_size": 2048 if on_gpu else 128,  # The low-latency all-to-all kernels begin at 2048.
        "num_hidden_layers": 4 if on_gpu else 2,
        "head_dim": 128,
        "num_attention_heads": heads,
        "num_key_value_heads": heads // 2,
        "num_experts": math.lcm(8, group if parallel.expert else parallel.tensor, config.trainer.expert_parallel),
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 128 * (2 if parallel.expert else group),
        "intermediate_size": 128 * parallel.tensor,
        "norm_topk_prob": True,
        "max_position_embeddings": _POSITIONS,
        "eos_token_id": 11,
        "tie_word_embeddings": False,
    }


def write_model_files(directory: Path, settings: dict[str, Any]) -> None:
    """Write all of the model but its weights. The tokenizer is the demo's, with numbers of several digits added."""
    demo = Path(ModelConfig(name=TINY_MODEL).source)
    directory.mkdir(parents=True)
    (directory / "config.json").write_text(json.dumps(settings, indent=2))
    shutil.copyfile(demo / "tokenizer_config.json", directory / "tokenizer_config.json")
    tokenizer = json.loads((demo / "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary |= {str(number): number for number in range(len(vocabulary), _VOCABULARY)}
    (directory / "tokenizer.json").write_text(json.dumps(tokenizer))


def write_tasks(path: Path) -> None:
    digits = random.Random(0)
    prompts = ("".join(digits.choices("0123456789", k=_PROMPT_TOKENS)) for _ in range(256))
    path.write_text("".join(json.dumps({"prompt": prompt}) + "\n" for prompt in prompts))


def trial_config(config: RunConfig, model: Path, tasks: Path, *, width: int) -> RunConfig:
    """Keep the run's shape, and replace what belongs to its model, its tasks and its loss. `width` is the model's.

    A teacher that rollbus serves becomes the tiny model too. One at `teacher.url` has another vocabulary, and is left out.
    """
    user = config.model_dump(mode="json", exclude_none=True)
    inference, trainer = user["inference"], user["trainer"]
    inference["max_model_len"] = min(inference.get("max_model_len", _POSITIONS), _POSITIONS)
    inference["max_model_len"] = max(inference["max_model_len"], 2 * _PROMPT_TOKENS)
    teacher = user["teacher"] | {"name": str(model)} if config.teacher_replicas else None
    sections = [inference["vllm"], inference["vllm"]["prefill"], inference["vllm"]["decode"]]
    for section in [*sections, teacher["vllm"]] if teacher else sections:
        section["args"] = {name: value for name, value in section["args"].items() if _suits_any_model(name)}
    for key in "loop", "loss", "warmup_steps", "lr_decay", "eps", "updates_per_step":
        trainer.pop(key, None)
    trainer |= {"lr": _STEP_SIZE / width, **_limits(config)}
    if teacher:
        trainer["loss"] = {"distill_coef": 0.01}
    if trainer["train_only"]:
        trainer["train_only"] = ["*.self_attn.*"]
    trainer.get("lora", {}).pop("targets", None)
    # Enough groups for every rank and every engine to get some.
    groups = max(8, config.trainer.ranks, 2 * len(config.inference.deployment.slots))
    return RunConfig.model_validate(
        {
            "max_steps": STEPS,
            "model": {"name": str(model), "dtype": config.model.dtype},
            # The reward is for a reply that ends in an even digit.
            "env": {"trial": {"tasks": str(tasks), "reward": "pattern", "args": {"regex": "[02468]$"}}},
            "sampling": {"max_tokens": 8, "top_p": config.sampling.top_p, "top_k": config.sampling.top_k},
            "rollouts": {"processes": config.rollouts.processes, "group_size": 4, "reward_processes": 1},
            # Without lag, every step compares the engines with the weights that they should have.
            "packer": {"processes": config.packer.processes, "groups_per_step": groups, "max_policy_lag": 0}
            | {"max_tokens": _POSITIONS},
            "trainer": trainer,
            "teacher": teacher,
            "inference": inference,
            "bus": user["bus"],
            "supervisor": user["supervisor"] | {"max_restarts": 0},
            "slurm": user["slurm"],
        }
    )


def _limits(config: RunConfig) -> dict[str, float]:
    """Return how far the engines may differ from the trainer. If they quantise, the user's own limits may be higher."""
    limits = {"max_mismatch_kl": MAX_MISMATCH_KL, "max_route_disagreement": 0.5}
    arguments = [users_arguments(config.inference.vllm, slot.role) for slot in config.inference.deployment.slots]
    if not any(each.get("quantization") or each.get("kv_cache_dtype", "auto") != "auto" for each in arguments):
        return limits
    return {key: max(limit, getattr(config.trainer, key) or 0) for key, limit in limits.items()}


def _suits_any_model(argument: str) -> bool:
    return not argument.lstrip("-").replace("-", "_").startswith(_ARGUMENTS_FOR_ONE_MODEL)
