import errno
from pathlib import Path

import pytest

from schemas.runtime.files import write_atomically, write_failure


def test_a_full_disk_is_reported_with_the_file_that_was_being_written(tmp_path, monkeypatch):
    monkeypatch.setattr(Path, "open", lambda *_, **__: open("/dev/full", "wb"))  # noqa: PTH123, SIM115

    with pytest.raises(OSError, match="No space") as raised:
        write_atomically(tmp_path / "progress.json", b"{}")

    assert raised.value.errno == errno.ENOSPC
    assert str(write_failure(raised.value)) == f"cannot write to {tmp_path / 'progress.json'}: No space left on device"
