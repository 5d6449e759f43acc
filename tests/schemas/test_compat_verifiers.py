"""What rollbus uses of verifiers beyond its exports is still there. A name that has gone fails the import below."""

import verifiers.v1 as vf

from producers.envs import verifiers_harness
from schemas.compat import verifiers as compat
from tests.producers.envs import repeated_digit


def test_taskset_class_finds_the_taskset_of_a_module(monkeypatch):
    monkeypatch.syspath_prepend(repeated_digit.__file__.removesuffix("repeated_digit.py"))

    assert compat.taskset_class("repeated_digit").__name__ == "Digits"


def test_message_to_wire_gives_an_openai_message():
    assert compat.message_to_wire(vf.UserMessage(content="hi")) == {"role": "user", "content": "hi"}


def test_register_harness_makes_a_harness_loadable_by_its_id():
    compat.register_harness("registered_by_a_test", verifiers_harness)

    harness = vf.load_harness(vf.HarnessConfig(id="registered_by_a_test"))

    assert isinstance(harness, verifiers_harness.OneCall)


def test_prime_inference_host_is_a_clients_default_until_the_variable_replaces_it(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv(compat.DEFAULT_URL_VARIABLE, raising=False)
    assert compat.PRIME_INFERENCE_HOST in vf.EvalClientConfig().base_url

    monkeypatch.setenv(compat.DEFAULT_URL_VARIABLE, "unusable:")
    assert vf.EvalClientConfig().base_url == "unusable:"
