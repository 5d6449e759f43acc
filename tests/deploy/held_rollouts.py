"""Keeping a short run from finishing before a test has acted on it, however late the test is."""

import asyncio
import json
from pathlib import Path

from producers.envs.reverse_digits import ReverseDigits
from schemas.runtime.run_dir import RunDir


class Hold:
    """With `settings`, the run in `out` starts no rollout from when it has trained `after_step` until `release`.

    The rollouts that are under way by then may fill up to `packer.max_policy_lag` more steps.
    """

    def __init__(self, out, *, after_step):
        self._released = out.with_name(f"{out.name} released")
        args = {"metrics": str(RunDir(out).metrics), "after_step": after_step, "released": str(self._released)}
        self.settings = [f"env.reverse.type={__file__}:HeldReverseDigits"]
        self.settings += [f"env.reverse.args.{name}={json.dumps(value)}" for name, value in args.items()]

    def release(self):
        self._released.touch()


class HeldReverseDigits(ReverseDigits):
    def __init__(self, metrics, after_step, released):
        super().__init__()
        self._metrics, self._after_step, self._released = Path(metrics), after_step, Path(released)
        self._turn = asyncio.Lock()  # Hundreds of rollouts may wait, and only one of them polls.

    async def rollout(self, task, chat):
        async with self._turn:
            while not self._released.exists() and self._trained_steps() >= self._after_step:
                await asyncio.sleep(0.05)
        return await super().rollout(task, chat)

    def _trained_steps(self):
        return self._metrics.read_bytes().count(b"\n") if self._metrics.exists() else 0
