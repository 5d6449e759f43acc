"""`rollbus`, whose services and router reach the broker and the engines through the test's proxies.

`$CHAOS_NOTES/proxies.json` has each proxy's port. The supervisor's health checks still go straight to their process.
"""

import dataclasses
import json
import os
from pathlib import Path

from msgspec.structs import replace

from deploy.cli.main import main
from deploy.local import placement
from deploy.planning.place import place


def place_behind_proxies(*arguments, **options):
    ports = json.loads(Path(os.environ["CHAOS_NOTES"], "proxies.json").read_text())
    placed = place(*arguments, **options)
    engines = [replace(engine, url=f"http://127.0.0.1:{ports[engine.name]}") for engine in placed.addresses.engines]
    addresses = replace(placed.addresses, engines=engines, own_bus_url=f"nats://127.0.0.1:{ports['nats']}")
    return dataclasses.replace(placed, addresses=addresses)


placement.place = place_behind_proxies
main(prog_name="rollbus")
