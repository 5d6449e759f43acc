"""A config past a limit is refused in one short line that names the cause."""

import math
import re
from pathlib import Path
from typing import get_args, get_origin

import pytest

from schemas.config.limits import check_limits
from schemas.config.loading import dump_config, load_config, parse_config
from schemas.config.run import RunConfig, demo_config_path
from schemas.config.section import Section
from schemas.errors import ConfigError

DEMO = demo_config_path()
THRESHOLDS = ("max_grad_norm", "max_mismatch_kl", "easy_reward", "hard_reward", "pass_threshold")
NEEDS = {
    "teacher.": ["teacher.name=a/b"],
    "eval.": ["eval.env.reverse.type=reverse_digits"],
    "inference.router.": ["inference.router={type='llm-d'}", "inference.deployment.type=multi_node"],
    "env.reverse.overlong_penalty": ["env.reverse.overlong_buffer_tokens=1"],
    "packer.max_late_lag": ["packer.late_groups=train"],
}


def numeric_keys(annotation, key=""):
    if isinstance(annotation, type) and issubclass(annotation, Section):
        for name, field in annotation.model_fields.items():
            yield from numeric_keys(field.annotation, f"{key}.{name}".lstrip("."))
    elif get_origin(annotation) is dict:
        if isinstance(section := get_args(annotation)[1], type):
            yield from numeric_keys(section, f"{key}.reverse")
    elif annotation in (int, float):
        yield key, annotation
    elif get_origin(annotation) is not tuple:
        for member in get_args(annotation):
            yield from numeric_keys(member, key)


KEYS = dict(numeric_keys(RunConfig))


def refusal(*overrides, text=None):
    with pytest.raises(ConfigError) as raised:
        check_limits(parse_config(DEMO.read_text() if text is None else text, DEMO, overrides))
    message = str(raised.value).replace(str(DEMO), "FILE")
    assert len(message.splitlines()) == 1
    assert len(message) < 600
    return message


def test_every_numeric_key_refuses_booleans_nan_infinity_and_absurd_sizes():
    assert len(KEYS) > 90
    for key, kind in KEYS.items():
        name = key.rpartition(".")[2]
        absurd = [] if name in THRESHOLDS else [10**20, -(10**20)] if kind is int else [1e-320, -1e308]
        if kind is float and absurd and not name.endswith("_s"):
            absurd.append(1e308)
        needs = [each for prefix, settings in NEEDS.items() if key.startswith(prefix) for each in settings]
        for value in ["true", "false", "nan", "inf", "-inf", *absurd]:
            assert name in refusal(*needs, f"{key}={value}", text="model.name = 'rollbus:tiny-moe'"), (key, value)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["max_steps=true"], "max_steps: expected a number, not true"),
        (["trainer.betas=[0.9, false]"], "trainer.betas: expected a number, not false"),
        (["inference.router={type='llm-d', scorers={queue-scorer=true}}"], "scorers: expected a number"),
        (["seed=99999999999999999999999"], "seed = 9+: .* 18446744073709551615"),
        (["rollouts.processes=100000000"], "rollouts.processes = 100000000: .* 1024"),
        (["trainer.ranks=1000000000"], "trainer.ranks = 1000000000: .* 16384"),
        (["inference.deployment.engines_per_node=1000000000"], "engines_per_node = 1000000000: .* 1024"),
        (["inference.deployment={type='disaggregated', replicas=16384, decode_nodes=16384}"], "at most 16384"),
        (["rollouts.worker_timeout_s=1e-9"], "rollouts.worker_timeout_s = 1e-09 .* at least 0.1"),
        (["sampling.temperature=1e7"], "sampling.temperature = .* at most 100"),
        (["env.reverse.args.x=" + "[" * 2000 + "]" * 2000], "--set env.reverse.args.x: .* more than 64 deep"),
        (["env.reverse.args." + "a." * 2000 + "a=1"], "more than 64 deep"),
        (["seed=" + "9" * 5000], "--set seed: an integer has more than 38 digits"),
        (["max_steps=" + "x" * 100_000], "max_steps = 'x+ ... x+': Input should be a valid integer"),
        (["env.reverse.system_prompt=caf\udce9"], "is not UTF-8"),
        (["env.reverse.system_prompt=" + "x" * 1_000_000], "the limit is 900000"),
    ],
    ids=lambda value: f"{value[0]!a:.50}" if isinstance(value, list) else "",
)
def test_a_setting_past_a_limit_is_named(overrides, message):
    assert re.search(message, refusal(*overrides))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x = " + "[" * 2000 + "]" * 2000, "nest more than 64 deep"),
        ("x = " + "{a=" * 100 + "1" + "}" * 100, "nest more than 64 deep"),
        ("\n" + "a . 'b.c'." * 100_000 + "a = 1", "nest more than 64 deep (at line 2)"),
        ("x = [" + "[]," * 200_000 + "]", "more than 100000 tables and arrays"),
        ("seed = " + "9" * 5000, "more than 38 digits"),
        ("[env.a.args]\nx = [0x" + "f" * 5000 + "]", "more than 38 digits (at env.a.args.x)"),
        ('"a\\nb" = 1', "unknown key a\\nb"),
        ("#" * (5 << 20), "larger than 4 MiB"),
        ("a = '\u00a0' # \u00a0\nseed =\u00a01", "line 2 has the character U+00A0 NO-BREAK SPACE"),
        ('a = """\n"""\nb = \u201cx\u201d', "line 3 has the character U+201C LEFT DOUBLE QUOTATION MARK"),
        ("```toml\nseed = 1\n```\n", "line 1 is a Markdown code fence"),
    ],
    ids=lambda value: f"{value!a:.30}",
)
def test_a_file_past_a_limit_or_with_a_hidden_mistake_is_named(text, message):
    assert message in refusal(text=text)


def test_an_endless_file_is_not_read_to_its_end():
    with pytest.raises(ConfigError, match="larger than 4 MiB"):
        load_config(Path("/dev/zero"))


def test_thousands_of_unknown_keys_give_a_short_list():
    with pytest.raises(ConfigError) as raised:
        parse_config("".join(f"key{number} = 1\n" for number in range(5000)), DEMO)

    assert len(str(raised.value).splitlines()) == 101


def test_values_that_stand_for_never_still_start_a_run():
    never = [f"{key}={2**63 - 1}" for key in ("max_steps", "checkpoint.every", "supervisor.max_restarts")]
    config = load_config(DEMO, [*never, f"seed={2**64 - 1}", "trainer.max_grad_norm=1e308", "rollouts.timeout_s=1e99"])

    check_limits(config)
    assert (config.trainer.max_grad_norm, config.rollouts.timeout_s) == (1e308, 1e9)


def test_text_and_free_tables_are_not_held_to_the_limits():
    text = "a." * 100 + "[" * 100 + "\u00a0```"
    overrides = [f"env.reverse.system_prompt='{text}'", "env.reverse.args={flag=true, tiny=1e-300, cap=inf}"]
    overrides += ["env.reverse.split_by=1\nother = 2", "inference.engine=vllm", "inference.vllm.env.FLAG=true"]

    config = parse_config(dump_config(load_config(DEMO, overrides)), DEMO)

    check_limits(config)
    env = config.env["reverse"]
    assert (env.system_prompt, env.args, env.split_by) == (
        text,
        {"flag": True, "tiny": 1e-300, "cap": math.inf},
        "1\nother = 2",
    )
    assert config.inference.vllm.env == {"FLAG": 1}


def test_a_recorded_config_that_a_launch_now_refuses_still_loads():
    config = load_config(DEMO, ["trainer.lr=1e308", "rollouts.worker_timeout_s=1e-9"])

    assert (config.trainer.lr, config.rollouts.worker_timeout_s) == (1e308, 1e-9)
