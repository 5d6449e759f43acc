"""Following a page as its reader does: saving its files, running its commands, and comparing what they print.

A page may have three kinds of code block:

- `sh`: commands, one to a line.
- `python`, `toml` or `json`: a file, whose name is in the paragraph before the block.
- `text`: some lines of what the last `sh` block prints. Numbers may differ, and `...` stands for any text.
"""

import os
import re
import subprocess
from contextlib import contextmanager

from tests.deploy.launching import FREE_PORTS
from tests.docs.markdown import code_blocks
from tests.docs.viewing import visit_viewer

_RUN_SETTINGS = (*FREE_PORTS, "rollouts.reward_processes=1")
"""Each further process of a reward costs a start of Python."""
_SUFFIXES = {"python": "py", "toml": "toml", "json": "jsonl"}
_NUMBER = re.compile(r"\d+-[0-9a-f]{8}|-?\d+(?:[.,:]\d+)*(?:e[-+]?\d+)?")
"""A label of weights, a number or a duration."""


def commands(block):
    """The commands of an `sh` block, without their comments."""
    return [line.partition(" #")[0].strip() for line in block.text.splitlines() if line.strip()]


def commands_of(page):
    return [command for block in code_blocks(page) if block.language == "sh" for command in commands(block)]


def file_name(block):
    """The name under which the page says to save `block`, or None."""
    suffix = _SUFFIXES.get(block.language)
    name = suffix and re.search(rf"`(\w+\.{suffix})`", block.introduction)
    return name[1] if name else None


def lines_not_printed(shown, printed):
    """The lines of `shown` that have the form of no line of `printed`."""
    forms = [_form(line) for line in printed.splitlines()]
    missing = []
    for line in shown.splitlines():
        pattern = ".*".join(re.escape(part.strip()) for part in _form(line).split("..."))
        if not any(re.fullmatch(pattern, form) for form in forms):
            missing.append(line)
    return missing


def _form(line):
    return " ".join(_NUMBER.sub("0", line).split())


class Reader:
    """A shell in `directory`, with `venv` activated and no way to the model hub."""

    def __init__(self, venv, directory):
        self.directory = directory
        self.viewed = []
        """For each `rollbus view`, the names of the runs that it listed."""
        self.env = os.environ | {
            "PATH": f"{venv}/bin:{os.environ['PATH']}",
            "HF_HUB_OFFLINE": "1",
            "HF_HUB_CACHE": str(directory.with_name("hub")),
        }
        self.env.pop("PYTHONPATH", None)
        directory.mkdir()

    def follow(self, page, instead):
        """Go through `page`. `instead` has what to run in the place of some commands, or None to leave one out."""
        printed = ""
        for block in code_blocks(page):
            if block.language == "sh":
                chosen = [instead.get(command, command) for command in commands(block)]
                printed = "".join(self.run(command) for command in chosen if command)
            elif block.language == "text":
                assert lines_not_printed(block.text, printed) == [], printed
            else:
                (self.directory / file_name(block)).write_text(block.text)

    def run(self, command):
        """Run one command on free ports, and return what it printed."""
        if command.startswith("rollbus view "):
            return self._view(command)
        if command.startswith("rollbus run "):
            command += "".join(f" --set {setting}" for setting in _RUN_SETTINGS)
        with self._start(command) as process:
            printed, _ = process.communicate(timeout=300)
        assert process.returncode == 0, f"{command}\n{printed}"
        return printed

    def _view(self, command):
        with self._start(f"{command} --port 0") as server:
            printed = server.stdout.readline()
            url = re.search(r"http://127\.0\.0\.1:\d+/", printed)
            assert url, printed + server.stdout.read()
            self.viewed.append(visit_viewer(url[0]))
            server.terminate()
            rest, _ = server.communicate(timeout=60)
        assert "Traceback" not in rest, rest
        return printed

    @contextmanager
    def _start(self, command):
        process = subprocess.Popen(
            ["sh", "-c", f"exec {command}"],
            cwd=self.directory,
            env=self.env,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        with process:
            try:
                yield process
            finally:
                process.kill()
