"""Fetching from `rollbus view` what a browser would fetch to show its page."""

import re
from urllib.parse import urljoin

import httpx

_FILE_IN_HTML = re.compile(r"""\b(?:src|href)=["']([^"':#]+)["']""")
_IMPORT = re.compile(r"""\b(?:from|import)\s*\(?["'](\.[^"']+)["']""")


def visit_viewer(url):
    """Fetch the page, its files and every module that those import. Returns the names of the runs."""
    with httpx.Client(trust_env=False, timeout=60) as client:
        page = client.get(url).raise_for_status()
        waiting = [urljoin(url, path) for path in _FILE_IN_HTML.findall(page.text)]
        fetched = set()
        while waiting:
            address = waiting.pop()
            if address in fetched:
                continue
            fetched.add(address)
            response = client.get(address).raise_for_status()
            if "javascript" in response.headers["content-type"]:
                waiting += [urljoin(address, path) for path in _IMPORT.findall(response.text)]
        runs = client.get(urljoin(url, "api/runs")).raise_for_status().json()["runs"]
    assert {"js", "css"} <= {address.rpartition(".")[2] for address in fetched}
    return [run["name"] for run in runs]
