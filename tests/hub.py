"""A stand-in for the Hugging Face hub, which can move a model's branch, and fail as a firewall makes the real one fail.

`python -m tests.hub HOST PORT` refuses every request, and prints a line for each.
"""

import hashlib
import json
import shutil
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

from schemas.config.model import snapshots_folder


def put_in_cache(cache, name, directory):
    """Leave a model in a cache as a download of its `main` branch would."""
    commit = "a" * 40
    snapshot = shutil.copytree(directory, cache / snapshots_folder(name) / commit)
    (snapshot.parents[1] / "refs").mkdir(exist_ok=True)
    (snapshot.parents[1] / "refs" / "main").write_text(commit)
    return snapshot


class Hub(ThreadingHTTPServer):
    def __init__(self, host="127.0.0.1", port=0, on_request=None):
        super().__init__((host, port), _Handler)
        self.url = f"http://{host}:{self.server_port}"
        self.fault = None
        """`refused`, `silent`, or `no files`, with which only the API answers."""
        self.requests = []
        self.on_request = on_request or self.requests.append
        self.main = {}
        self.commits = {}
        self.closing = threading.Event()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.closing.set()
        self.shutdown()
        self.server_close()

    def push(self, name, directory):
        """Make the files of `directory` the model's `main` branch, and return the commit."""
        commit = self.main[name] = hashlib.sha1(b"%d" % len(self.commits)).hexdigest()
        self.commits[commit] = {path.name: path.read_bytes() for path in directory.iterdir() if path.is_file()}
        return commit


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        hub.on_request(f"{self.client_address[0]} {self.command} {self.path}")
        if hub.fault == "silent":
            hub.closing.wait(120)
        elif hub.fault == "refused" or (hub.fault == "no files" and "/resolve/" in self.path):
            self.send_error(403)
        else:
            try:
                self._answer(hub)
            except KeyError:
                self.send_error(404)

    do_HEAD = do_CONNECT = do_POST = do_GET

    def _answer(self, hub):
        owner, model, *rest = unquote(urlsplit(self.path).path).removeprefix("/api/models").strip("/").split("/")
        kind, revision, *file = rest or ["revision", "main"]
        commit = hub.main[f"{owner}/{model}"] if revision == "main" else revision
        files = hub.commits[commit]
        if kind == "resolve":
            body = files["/".join(file)]
        elif kind == "tree":
            tree = [{"type": "file", "path": path, "size": len(data), "oid": _id(data)} for path, data in files.items()]
            body = json.dumps(tree).encode()
        else:
            siblings = [{"rfilename": path} for path in files]
            body = json.dumps({"id": f"{owner}/{model}", "sha": commit, "siblings": siblings}).encode()
        self.send_response(200)
        for header, value in {"X-Repo-Commit": commit, "ETag": f'"{_id(body)}"', "Content-Length": len(body)}.items():
            self.send_header(header, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


def _id(data):
    return hashlib.sha1(b"blob %d\0%s" % (len(data), data)).hexdigest()


if __name__ == "__main__":
    refusing = Hub(sys.argv[1], int(sys.argv[2]), on_request=lambda line: print(line, flush=True))
    refusing.fault = "refused"
    print("listening", flush=True)
    refusing.serve_forever()
