"""The viewer's application in this process, and `rollbus view` in another."""

import re
import subprocess
import sys
from contextlib import contextmanager

from starlette.testclient import TestClient

from deploy.viewer.app import make_app
from deploy.viewer.directories import find_runs
from deploy.viewer.watched_run import WatchedRun


class Viewer:
    def __init__(self, directory, *, allowed_hosts=(), loads_tasks=True):
        ((self.name, self.run_dir),) = find_runs([directory]).items()
        runs = {self.name: WatchedRun(self.name, self.run_dir, loads_tasks=loads_tasks)}
        self.client = TestClient(make_app(runs, allowed_hosts), base_url="http://localhost")

    def ask(self, question, *, status=200, **parameters):
        response = self.client.get(f"/api/{question}", params={"run": self.name, **parameters})
        assert response.status_code == status, response.text
        return response.json() if status == 200 else response.json()["error"]

    @property
    def summary(self):
        return self.ask("runs")["runs"][0]

    def search(self, **parameters):
        while not (found := self.ask("groups", **parameters))["done"]:
            pass
        return found

    def groups(self, **parameters):
        return [row["group"] for row in self.search(**parameters)["rows"]]


@contextmanager
def serving(*arguments):
    """Run `rollbus view`, and give its URL. It must end cleanly on SIGTERM, having logged no error."""
    command = [sys.executable, "-m", "deploy", "view", "--port=0", *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            ready = re.search(r"http://\S+", process.stdout.readline())
            assert ready, process.stderr.read()
            yield ready[0]
        finally:
            process.terminate()
        assert (process.communicate(timeout=60)[1], process.returncode) == ("", 0)
