import pytest

from tests.deploy.rescoring.recording import Run


@pytest.fixture
def run(tmp_path, broker):
    """A run with no step yet, beside `tasks.jsonl`, whose 40 answers are digits from 0 to 3."""
    return Run(tmp_path, broker)
