"""Small models on disk, and steps for them, for the trainer's tests."""

import shutil
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from consumers.trainer.client.batches import MicroBatch, Step
from consumers.trainer.learner import Learner
from consumers.trainer.modeling.load import load_model
from consumers.trainer.parallel import ParallelDims
from schemas.columns import TEACHER_LOGPROBS
from schemas.config.model import TINY_MODEL, ModelConfig
from schemas.config.run import RunConfig
from schemas.events import UpdateSize

VOCAB, EXPERTS, MOE_LAYERS, TOP_K = 12, 8, 2, 2
PROMPT = 3
TEACHER = TEACHER_LOGPROBS.name
ONE_RANK = ParallelDims.single_process()


def run_config(name=TINY_MODEL, dtype="float32", *, seed=0, temperature=1.0, **trainer):
    return RunConfig.model_validate(
        {
            "max_steps": 4,
            "seed": seed,
            "model": {"name": str(name), "dtype": dtype},
            "sampling": {"temperature": temperature},
            "trainer": {"lr": 1e-2, **trainer},
        }
    )


def model_for(config, dims=ONE_RANK):
    return load_model(config.model, config.trainer, dims, seed=config.seed)


def learner_for(model, config, dims=ONE_RANK):
    return Learner(
        model,
        config.trainer,
        dims,
        temperature=config.sampling.temperature,
        max_steps=config.max_steps,
        max_reply_tokens=config.sampling.max_tokens,
        max_tokens=config.packer.max_tokens,
    )


def accumulate_gradient(learner, step):
    """Train on `step` as one update, but leave the gradient with the optimiser. Returns the step's means."""
    with patch.object(learner.optimizer, "step", return_value=0.0):
        metrics = learner.train_on(replace(step, update_sizes=()))
    return {name: value for name, value in metrics.items() if name not in ("grad_norm", "lr", "update_skipped")}


def write_model(directory, family, **settings):
    """A pretrained model of `family`, with the demo's tokenizer and, if it has experts, the demo's shape of routes."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = AutoConfig.for_model(
        family, vocab_size=VOCAB, num_hidden_layers=MOE_LAYERS, **{"initializer_range": 0.5} | sizes | settings
    )
    AutoModelForCausalLM.from_config(config).save_pretrained(directory)
    for file in Path(ModelConfig(name=TINY_MODEL).source).glob("tokenizer*"):
        shutil.copy(file, directory)
    return directory


def sample(length, seed, *, trains=True):
    """One sample's per-token values, with random routes."""
    generator = torch.Generator().manual_seed(seed)
    return {
        "tokens": torch.randint(VOCAB, (length,), generator=generator),
        "loss_mask": (torch.arange(length) >= PROMPT) & trains,
        "logprobs": -2.5 + 0.3 * torch.randn(length, generator=generator),
        "advantages": torch.randn(1, generator=generator).repeat(length),
        "routes": torch.rand(length, MOE_LAYERS, EXPERTS, generator=generator).topk(TOP_K).indices,
        "routed": (torch.arange(length) < length - 1) & trains,
    }


def padding(length):
    return sample(length, seed=99, trains=False)


def step_of(*micro_batches, number=1, routes=True):
    """Each micro-batch is a list of samples."""
    batches = []
    for samples in micro_batches:
        fields = {name: torch.cat([each[name] for each in samples]) for name in samples[0]}
        if TEACHER in fields:
            fields["columns"] = {TEACHER: fields.pop(TEACHER)}
        fields |= {} if routes else {"routes": None}
        batches.append(MicroBatch(lengths=[len(each["tokens"]) for each in samples], **fields))
    loss_tokens = sum(int(batch.loss_mask.sum()) for batch in batches)
    return Step(number=number, loss_tokens=loss_tokens, rollouts=sum(map(len, micro_batches)), micro_batches=batches)


def step_of_updates(*updates):
    """Join steps into the updates of one."""
    sizes = [UpdateSize(len(each.micro_batches), each.loss_tokens, each.rollouts) for each in updates]
    batches = [batch for each in updates for batch in each.micro_batches]
    totals = sum(each.loss_tokens for each in updates), sum(each.rollouts for each in updates)
    return Step(updates[0].number, *totals, batches, sizes)


def numbered_step(number):
    return step_of([sample(7, number), sample(5, number + 10)], [sample(9, number + 20)], number=number)


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def write_snapshot(snapshot, directory, dims=ONE_RANK):
    """Write `snapshot` as a session's writer would, and return `directory`."""
    directory.mkdir(parents=True, exist_ok=True)
    snapshot.write(directory)
    dims.world.barrier()
    if snapshot.finish and dims.world.index == 0:
        snapshot.finish(directory)
    return directory
