import random

import pytest

from consumers.trainer.client import metrics_file
from consumers.trainer.client.metrics_file import append_line, cut_after


@pytest.mark.parametrize("seed", range(20))
def test_whatever_follows_the_checkpoints_line_is_cut_off(tmp_path, monkeypatch, seed):
    rng, path = random.Random(seed), tmp_path / "metrics.jsonl"
    monkeypatch.setattr(metrics_file, "_BLOCK_BYTES", rng.choice([1, 7, 64, 4096]))
    checkpoint = rng.randint(0, 5)
    path.touch()
    for step in range(1, checkpoint + 1):
        append_line(path, {"step": step, "x" * rng.randint(1, 90): 0.5})
    kept = path.read_bytes()
    tails = [b'{"step":7}\n', b"\0" * 100, b'{"step":8,"lo', b"\n", b"\xff\xfe\n"]
    path.write_bytes(kept + b"".join(rng.choices(tails, k=rng.randint(0, 4))))

    cut_after(path, checkpoint)

    assert path.read_bytes() == kept


def test_the_lines_before_the_checkpoints_are_not_parsed(tmp_path, monkeypatch):
    path, parsed, step_of = tmp_path / "metrics.jsonl", [], metrics_file._step_of
    path.write_text("".join(f'{{"step":{step}}}\n' for step in range(1, 10_001)))
    monkeypatch.setattr(metrics_file, "_step_of", lambda line: parsed.append(line) or step_of(line))

    cut_after(path, 9_997)

    assert len(parsed) == 4
