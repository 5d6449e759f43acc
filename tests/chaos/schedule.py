"""Which faults come when. Faults come in bursts that share one recovery, because a recovery is what takes time."""

import time
from functools import partial
from itertools import chain, count

from tests.chaos import flips, full_disk, network, power_cut, processes, sigterm, steering
from tests.chaos.target import NO_END

INJECTORS = {
    "kill": processes.kill,
    "hiccup": processes.hiccup,
    "freeze": processes.freeze,
    "hiccup in a write": processes.hiccup_in_a_write,
    "torn write": processes.tear_a_write,
    "lost broker store": processes.lose_store,
    "partition from the broker": partial(network.partition, server="broker"),
    "partition from an engine": partial(network.partition, server="engine"),
    "half-open to the broker": partial(network.half_open, server="broker"),
    "half-open to an engine": partial(network.half_open, server="engine"),
    "SIGTERM": sigterm.terminate,
    "full disk": full_disk.fill_disk,
    "power cut": power_cut.cut_power,
    "flip in a checkpoint": flips.flip_checkpoint,
    "flip in weights": flips.flip_weights,
    "flip in a payload": flips.flip_payload,
    "flip in the recording": flips.flip_recording,
    "flip in the index": flips.flip_index,
}

LIGHT = {
    "kill": 6,
    "hiccup": 5,
    "freeze": 2,
    "partition from the broker": 3,
    "partition from an engine": 2,
    "half-open to the broker": 1.5,
    "half-open to an engine": 1.5,
}
"""The kinds that leave the trainer running, and how often each is drawn."""


class Schedule:
    """The bursts. Each but `outage` strikes a run that is training, and `recover` waits until it trains again."""

    def __init__(self, target, journal, rng):
        self._target = target
        self._journal = journal
        self._rng = rng
        names = ["nats", "router", *network.BROKERS_CLIENTS, *target.engines]
        if target.config.teacher:
            names.append("teacher-0")
        to_replace = self._dealt([name for name in names if name != "trainer"])
        self._victims = {"kill": to_replace, "freeze": to_replace, "hiccup": self._dealt(names)}

    def strike(self, kind, *arguments):
        """Inject one fault, and return whether there was anything to strike."""
        fault = INJECTORS[kind](self._target, self._rng, *arguments)
        self._journal.add(kind, fault)
        return fault is not None

    def recover(self):
        """Wait for one step more than the trainer can have had in hand, so that every part has worked since."""
        self._target.train(self._target.config.packer.max_policy_lag + 2)
        self._journal.settle()
        self._journal.note(f"training at step {self._target.furthest_step()}")

    def light(self, kinds):
        """Strike in quick succession, so that the later faults hit a run that is recovering."""
        with steering.changing_settings(self._target, self._rng):
            for kind in kinds:
                self.strike(kind, *([next(self._victims[kind])] if kind in self._victims else []))
                time.sleep(self._rng.uniform(0, 0.3))

    def draw_light(self, number):
        return self._rng.choices(list(LIGHT), list(LIGHT.values()), k=number)

    def damage(self):
        """Damage what engines and the trainer read, and have the trainer start again from its checkpoint.

        The broker's store is lost once the run has reported damage, and so in the middle of the recovery.
        """
        began = time.time()
        for _ in range(5):  # The trainer may be waiting for groups, and publish nothing.
            if self.strike("flip in weights"):
                break
            time.sleep(1.5)
        if not self.strike("torn write", "weights", 2):  # It has no step in hand, and gets none before the restart.
            self.strike("kill", "trainer")
        self.strike("flip in a checkpoint")
        self.strike("flip in a payload")
        self._target.within(10, lambda: flips.reported_damage(self._target.run_dir, since=began), every_s=0.5)
        time.sleep(self._rng.uniform(0.5, 2))
        self.strike("lost broker store")

    def crash(self):
        """Strike the trainer where nothing is damaged, so that it restarts from its newest checkpoint."""
        if self._rng.random() < 0.5:
            self.strike("torn write", "checkpoints")
        else:
            self.strike(self._rng.choice(["kill", "freeze"]), "trainer")

    def outage(self, stops, flipped, *, is_last=False, spares_a_record=False):
        """End the run with the first of `stops`. Each later one ends a resume that is starting. Then resume for good.

        The `flipped` kinds follow the power cut, which could otherwise wipe them out. If the outage `is_last`, the
        resume gets a last step, which is returned. `spares_a_record` is for the power cut.
        """
        target = self._target
        for kind in stops:
            if not target.is_running and (kind != "power cut" or kind == stops[-1]):
                target.start()
                target.launch.wait_until(lambda: target.process("recorder"), "the recorder to start")
            if kind == "full disk":  # At once, since after the recorder nothing writes until the trainer has started.
                self.strike(kind, kind != stops[0])
            else:
                time.sleep(self._rng.uniform(0, 2))
                self.strike(kind, *([spares_a_record] if kind == "power cut" else []))
            if kind == "power cut":
                for flip in flipped:
                    self.strike(flip)
        last_step = self._last_step() if is_last else NO_END
        self._journal.note("resuming" + (f" to step {last_step}" if is_last else ""))
        target.start(last_step)
        return last_step

    def _last_step(self):
        """A step that no packer can have passed. It is due for evaluation in any case, should the run be continued."""
        config = self._target.config
        earliest = self._target.furthest_step() + config.packer.max_policy_lag + 2
        return earliest + -earliest % config.eval.every

    def _dealt(self, names):
        """Each name once in a random order, again and again."""
        return chain.from_iterable(self._rng.sample(names, len(names)) for _ in count())
