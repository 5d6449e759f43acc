import pytest

from tests.deploy.inspection.written_run import eventful_run
from tests.deploy.viewer.chat_run import chat_run
from tests.deploy.viewer.viewing import Viewer


@pytest.fixture(scope="module")
def eventful(tmp_path_factory):
    """A viewer of `eventful_run`, which no test may change."""
    return Viewer(eventful_run(tmp_path_factory.mktemp("eventful")).path)


@pytest.fixture(scope="module")
def chat(tmp_path_factory):
    return Viewer(chat_run(tmp_path_factory.mktemp("chat")).path)
