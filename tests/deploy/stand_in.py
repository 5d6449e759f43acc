"""Stands in for the service that `MODULE CONFIG --out DIR ...` would be, without its imports or its work.

A service ends once DIR/finish exists. A file DIR/faults/NAME makes the process of that name misbehave.
"""

import argparse
import asyncio
import json
import os
import re
import signal
import sys
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

parser = argparse.ArgumentParser()
for option in ("module", "config", "--out", "--name", "--host", "--port", "--role"):
    parser.add_argument(option)
args, _ = parser.parse_known_args()
out = Path(args.out)
name = f"{args.name}-rank{os.environ['RANK']}" if "RANK" in os.environ else args.name


def fault():
    try:
        return (out / "faults" / name).read_text()
    except FileNotFoundError:
        return None


def fault_once(kind):
    if fault() != kind:
        return False
    (out / "faults" / name).unlink()
    return True


def put(path, value):
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}")
    draft.write_text(json.dumps(value))
    draft.replace(path)


def leave_a_daemon():
    """An orphan in a session of its own, deaf to SIGTERM."""
    if os.fork() == 0:
        os.setsid()
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        if os.fork() == 0:
            put(out / "daemons" / name, os.getpid())
            time.sleep(300)
        os._exit(0)


def on_sigterm(*_):
    with (out / "stopped").open("a") as stopped:
        stopped.write(f"{name}\n")
    os._exit(143)


class Engine(BaseHTTPRequestHandler):
    failed = False

    def do_GET(self):
        if fault_once("503"):
            Engine.failed = True
        self.send_response(503 if Engine.failed else 404 if fault() == "404" else 200)
        self.send_header("Content-Length", "0")
        self.end_headers()

    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.send_response(200)
        self.send_header("Content-Length", "2")
        self.end_headers()
        self.wfile.write(b"{}")

    def log_message(self, *_):
        pass


async def answer_together(count):
    """An engine that answers no request for generation until it holds `count` of them."""
    together = asyncio.Barrier(count)

    async def answer(reader, writer):
        head = (await reader.readuntil(b"\r\n\r\n")).lower()
        length = re.search(rb"content-length: (\d+)", head)
        if b"held" in await reader.readexactly(int(length[1]) if length else 0):
            await together.wait()
        writer.write(b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\nConnection: close\r\n\r\n{}")
        writer.close()

    await asyncio.start_server(answer, args.host, int(args.port), backlog=count)
    await asyncio.sleep(300)


def serve():
    deadline = time.monotonic() + 300
    while not (out / "finish").exists() and time.monotonic() < deadline:
        put(out / "live" / "heartbeats" / f"{name}.json", {"role": name, "pid": os.getpid(), "waiting_for": "the end"})
        if fault_once("compute"):
            until = time.monotonic() + 8
            while time.monotonic() < until:
                pass
            put(out / "computed", os.getpid())
        if name == "monitor":
            engines = [{"name": "engine-0", "label": "step-3"}]
            progress = {"step": 3, "max_steps": 3, "metrics": {"reward_mean": 0.5}, "engines": engines}
            put(out / "live" / "progress.json", progress)
        time.sleep(0.1)


signal.signal(signal.SIGTERM, signal.SIG_IGN if fault() == "deaf" else on_sigterm)
if fault_once("freeze"):
    os.kill(os.getpid(), signal.SIGSTOP)
if fault() == "daemon":
    leave_a_daemon()
if fault() == "crash":
    print("\x1b[2J[bold]the culprit's last words")
    sys.exit(7)
if fault() == "out of memory":
    bytearray(1 << 60)
if (fault() or "").startswith("die saying "):
    sys.exit(fault().removeprefix("die saying "))
if fault_once("lose the log"):
    from bus.streams import LogReplaced

    sys.exit(f"error: {LogReplaced()}")
if fault() == "refuse":
    print("error: this cannot work", file=sys.stderr)
    sys.exit(2)
if (fault() or "").startswith("hold "):
    asyncio.run(answer_together(int(fault().split()[1])))
if args.port:
    ThreadingHTTPServer((args.host, int(args.port)), Engine).serve_forever()
serve()
