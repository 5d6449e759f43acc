"""The injectors that could do too much or too little without a run showing it."""

import random
import socket
import subprocess
import sys
import time
from contextlib import closing

import pytest

from tests.chaos.power_cut import FATES, lose_unsynced
from tests.chaos.proxy import Proxy
from tests.waiting import wait_until

WRITER = """
import os, pathlib, sys
for number in range(40):
    draft = pathlib.Path(sys.argv[1], "draft")
    with draft.open("wb", buffering=0) as file:
        file.write(b"s" * 5000)
        os.fsync(file)
        file.write(b"u" * 20000)
    draft.rename(draft.with_name(f"partly-{number}"))
    draft.with_name(f"never-{number}").write_bytes(b"u" * 20000)
"""


def test_a_power_cut_takes_only_what_was_not_synced_and_takes_it_once(tmp_path, notes):
    disk, rng = tmp_path / "disk", random.Random(0)
    disk.mkdir()
    subprocess.run([sys.executable, "-c", WRITER, disk], check=True)

    fates = lose_unsynced(disk, notes / "fsyncs", rng)

    assert (len(fates), set(fates.values())) == (80, set(FATES))
    for path, fate in fates.items():
        content = path.read_bytes() if path.exists() else b""
        assert content.startswith(b"s" * 5000) == path.name.startswith("partly")
        assert (content.count(b"u") == 20000) == (fate == "kept")
    assert lose_unsynced(disk, notes / "fsyncs", rng) == {}


@pytest.fixture
def proxied():
    """A proxy, and a function that connects through it and returns the client's socket and the server's."""
    sockets = []
    with socket.create_server(("127.0.0.1", 0)) as server, closing(Proxy(lambda: server.getsockname()[1])) as proxy:

        def connect():
            sockets.extend([socket.create_connection(("127.0.0.1", proxy.port), 60), server.accept()[0]])
            return sockets[-2:]

        yield proxy, connect
        for each in sockets:
            each.close()


def test_a_partition_holds_back_one_clients_bytes_and_then_delivers_them(proxied):
    proxy, connect = proxied
    (cut_off, its_server), (other, others_server) = connect(), connect()
    cut = proxy.partition(lambda port: port == cut_off.getsockname()[1], 600)

    other.send(b"1")
    assert others_server.recv(1) == b"1"
    assert not cut.has_struck

    cut_off.send(b"2")
    wait_until(lambda: cut.has_struck)
    with pytest.raises(BlockingIOError):
        its_server.recv(1, socket.MSG_DONTWAIT)
    cut.until = time.monotonic()
    assert its_server.recv(1) == b"2"


def test_a_half_open_connection_hears_nothing_while_a_new_one_works(proxied):
    proxy, connect = proxied
    client, server = connect()
    cut = proxy.half_open(lambda port: True)

    server.send(b"1")
    server.close()
    wait_until(lambda: cut.has_struck)
    new_client, new_server = connect()
    new_server.send(b"2")

    assert new_client.recv(1) == b"2"
    client.setblocking(False)
    with pytest.raises(BlockingIOError):
        client.recv(1)
