import pytest

from tests.deploy.launching import Launch


@pytest.fixture
def launch(tmp_path):
    launches = []

    def start(*overrides, out="run", **options):
        launches.append(Launch(tmp_path / out, *overrides, **options))
        return launches[-1]

    yield start
    for each in launches:
        each.process.kill()
        each.process.wait()
