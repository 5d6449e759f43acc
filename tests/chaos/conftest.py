import os
import shutil
from collections import Counter
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from schemas.config.model import TINY_MODEL, ModelConfig


@pytest.fixture
def notes(tmp_path, monkeypatch):
    """The folder through which the test and the run's processes talk. From here on, their calls of fsync are noted."""
    path = tmp_path / "notes"
    path.mkdir()
    monkeypatch.setenv("CHAOS_NOTES", str(path))
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).with_name("site")), prepend=os.pathsep)
    return path


@pytest.fixture
def write_model(tmp_path):
    """Write the demo's model with a single layer, which halves the cost of a step on two ranks."""

    def write(name, seed):
        source = ModelConfig(name=TINY_MODEL).source
        torch.manual_seed(seed)
        config = AutoConfig.from_pretrained(source, num_hidden_layers=1, mlp_only_layers=[])
        AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path / name)
        for file in Path(source).glob("tokenizer*"):
            shutil.copy(file, tmp_path / name)
        return tmp_path / name

    return write


def pytest_terminal_summary(terminalreporter):
    """Print each seed's outcome, and the faults that struck over all seeds that passed."""
    reports = [report for report in terminalreporter.getreports("passed") if "chaos" in report.keywords]
    reports = [report for report in reports if "faults" in dict(report.user_properties)]
    total = Counter()
    for report in reports:
        properties = dict(report.user_properties)
        total.update(properties["faults"])
        terminalreporter.line(f"{report.head_line} in {report.duration:.0f} s: {properties['outcome']}")
    if reports:
        terminalreporter.section(f"{total.total()} faults survived")
        for kind, number in total.most_common():
            terminalreporter.line(f"{number:5}  {kind}")
