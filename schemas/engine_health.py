"""What an engine's `/health` says beyond vLLM's own 200 and 503. vLLM's environment imports this module too."""

from typing import Literal

OUT_OF_ROTATION = 423
"""The status of an engine that is to get no requests, and need not be replaced. A router takes it for unhealthy."""
ROTATION_HEADER = "x-rollbus-rotation"
"""The header of a health check in which the engine admin says whether the engine is to get requests."""
RotationWord = Literal["in", "out", "released"]
"""`released`: the run is over, and the engine is to serve on without an admin."""

READ_AHEAD = "/rollbus/read_ahead"
"""`POST {"path": DIRECTORY}` has an engine's node read those weights into memory, while the engine goes on generating."""
LOAD_ADAPTER = "/rollbus/load_adapter"
"""`POST {"path": DIRECTORY}` has a paused engine serve that LoRA adapter as its model, in place of the last."""
CALL_HEADER = "x-rollbus-call"
"""The header in which the engine admin gives each call an id."""
WITHDRAW = "/rollbus/unanswered_call"
"""`DELETE` with a call's id withdraws that call unless the engine is working on it, and answers `{"withdrawn": BOOL}`."""
ABOUT = "/rollbus/engine"
"""`GET` answers `{"name": NAME, "in_flight": REQUESTS, "started_with": {...}}`; see `schemas.engine_joining`."""
RUN_HEADER = "x-rollbus-run"
"""In a call to an engine that joins, the run's namespace. A copy of a run has the same credential, but not that."""
