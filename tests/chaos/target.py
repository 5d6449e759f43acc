"""The run that the faults strike, over all of its launches."""

import json
import re
import time
from contextlib import suppress
from functools import partial
from pathlib import Path
from urllib.parse import urlsplit

import psutil

from schemas.config.loading import load_config
from schemas.runtime.live import read_processes
from schemas.runtime.run_dir import RunDir
from tests.chaos.proxy import Proxy
from tests.deploy.launching import Launch, alive

HERE = Path(__file__).parent
NO_END = 100_000


class Target:
    def __init__(self, out, notes, settings):
        """`notes` is the folder that `$CHAOS_NOTES` names."""
        self.out = out
        self.run_dir = RunDir(out)
        self.notes = notes
        self._settings = [*settings, f"trainer.loop={HERE / 'stopped_writes.py'}:train"]
        self.config = load_config(HERE / "run.toml", self._settings)
        self.engines = [f"engine-{rank}" for rank in range(self.config.inference.deployment.engines_per_node)]
        self.proxies = {name: Proxy(partial(self._port_of, name)) for name in ["nats", *self.engines]}
        (notes / "proxies.json").write_text(json.dumps({name: proxy.port for name, proxy in self.proxies.items()}))
        self.launches = []
        self.seen = set()
        """Every process of the run that the test has come across."""
        self.damaged = set()
        """The checkpoints and weights that the test has damaged."""
        self._furthest_step = 0

    @property
    def launch(self):
        return self.launches[-1]

    @property
    def is_running(self):
        return self.launch.process.poll() is None

    def start(self, max_steps=NO_END):
        command, program = ("run", HERE / "run.toml"), HERE / "behind_proxies.py"
        settings = [*self._settings, f"max_steps={max_steps}"]
        self.launches.append(Launch(self.out, *settings, command=command, program=program))

    def descendants(self):
        found = []
        if self.is_running:
            with suppress(psutil.NoSuchProcess):
                found = self.launch.descendants()
        self.seen.update(found)
        return found

    def process(self, name):
        """The live process of this name in `processes.json`, or None."""
        pids = [entry.pid for entry in read_processes(self.run_dir) if entry.name == name]
        if not any(map(psutil.pid_exists, pids)):
            return None
        return next((process for process in self.descendants() if process.pid in pids and alive(process)), None)

    def rank(self, number):
        """The live process of a trainer rank, or None."""
        with suppress(psutil.Error):
            torchrun = self.process("trainer")
            for process in torchrun.children() if torchrun else []:
                if alive(process) and process.environ().get("RANK") == str(number):
                    return process
        return None

    def newest_weights(self):
        published = self.run_dir.weights.glob("[0-9]*")
        return max(published, key=lambda path: int(path.name.partition("-")[0]), default=None)

    def furthest_step(self):
        """The highest step that `metrics.jsonl` was ever seen to have. After a power cut that file may hold anything."""
        with suppress(FileNotFoundError):
            steps = re.findall(rb'^\{"step":(\d+),', self.run_dir.metrics.read_bytes(), re.MULTILINE)
            self._furthest_step = max([self._furthest_step, *map(int, steps)])
        return self._furthest_step

    def train(self, steps):
        """Wait until the run is so many steps further than it has ever been."""
        goal = self.furthest_step() + steps
        self.launch.wait_until(lambda: self.furthest_step() >= goal, f"step {goal}")
        self.descendants()

    def within(self, seconds, condition, every_s=0.02):
        """The first true value of `condition()`, or None if the time is up or the launcher has gone."""
        deadline = time.monotonic() + seconds
        while self.is_running and time.monotonic() < deadline:
            if value := condition():
                return value
            time.sleep(every_s)
        return None

    def close(self):
        if self.launches and self.is_running:
            self.descendants()
            self.launch.process.kill()
            self.launch.process.wait()
        for process in self.seen:
            with suppress(psutil.Error):
                process.kill()
        for proxy in self.proxies.values():
            proxy.close()

    def _port_of(self, name):
        for entry in read_processes(self.run_dir):
            if entry.name == name:
                return urlsplit(entry.url).port
        raise ConnectionRefusedError(f"{name} is not running")
