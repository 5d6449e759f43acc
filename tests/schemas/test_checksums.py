import random
import shutil
from pathlib import Path

import pytest

from schemas.errors import DamageError
from schemas.runtime import checksums
from schemas.runtime.checksums import CHECKSUM_FILE, hash_files, list_files, verify_directory, write_checksums
from tests.damaging import cut, flip


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(checksums, "PIECE_BYTES", 64)
    monkeypatch.setattr(checksums, "_READ_BYTES", 24)


def write_directory(directory, rng):
    (directory / "adapter").mkdir(parents=True)
    for name, size in {"empty": 0, "exact": 128, "adapter/a": rng.randint(2, 63), "b": rng.randint(65, 500)}.items():
        (directory / name).write_bytes(rng.randbytes(size))
    return write_checksums(directory, hash_files(directory, list_files(directory)))


def problems(directory, list_hash, shares):
    found = []
    for share in range(shares):
        try:
            assert verify_directory(directory, list_hash, share=share, shares=shares)
        except DamageError as damage:
            found.append(str(damage))
    return found


@pytest.mark.parametrize("seed", range(30))
def test_any_damage_is_found_and_named_however_many_share_the_work(tmp_path, seed):
    rng = random.Random(seed)
    list_hash, shares = write_directory(tmp_path, rng), rng.randint(1, 20)
    assert problems(tmp_path, list_hash, shares) == []

    victim = tmp_path / rng.choice(["exact", "adapter/a", "b", CHECKSUM_FILE])
    harms = [lambda path: flip(path, rng.randrange(path.stat().st_size), keep_time=True), cut, Path.unlink]
    harm = harms[seed % 3]
    harm(victim)

    found = problems(tmp_path, list_hash, shares)
    assert found
    assert all(str(victim) in problem for problem in found)
    if harm is harms[0] and victim.name != CHECKSUM_FILE:
        assert len(found) == 1  # No piece is read twice.


def test_only_a_directory_that_was_announced_without_checksums_may_lack_them(tmp_path):
    directory = tmp_path / "weights"
    list_hash = write_directory(directory, random.Random(0))
    (directory / CHECKSUM_FILE).unlink()

    assert verify_directory(directory, "") is False
    with pytest.raises(DamageError, match=f"{CHECKSUM_FILE} is missing"):
        verify_directory(directory, list_hash)
    shutil.rmtree(directory)
    for given in "", list_hash:
        with pytest.raises(DamageError, match="weights is missing"):
            verify_directory(directory, given)


@pytest.mark.parametrize(
    "content",
    [b"", b"[]", b'{"\xff": 1}', b'{"a": {"size": 999, "xxh3": ["0"]}}', b'{"../a": {"size": 0, "xxh3": ["0"]}}'],
)
def test_a_malformed_list_is_damage(tmp_path, content):
    (tmp_path / CHECKSUM_FILE).write_bytes(content)

    with pytest.raises(DamageError, match=CHECKSUM_FILE):
        verify_directory(tmp_path, "")
