"""Runs vLLM's API server as it is, in vLLM's environment, and tells a refusal to start from a crash."""

import runpy
import sys
import traceback
from importlib.metadata import packages_distributions, version

from schemas.errors import KNOWN_VLLM

_SERVER = "vllm.entrypoints.launchers.api_server.entry"
_EXIT_REFUSED = 2


def main() -> None:
    try:
        runpy.run_module(_SERVER, run_name="__main__")
    except SystemExit as ending:
        if ending.code == _EXIT_REFUSED:  # argparse's, which has said why.
            _explain()
        raise
    except Exception as error:
        traceback.print_exception(error, limit=-1)
        _explain()
        # A worker's failure comes as a RuntimeError, whether another try would help or not.
        sys.exit(_EXIT_REFUSED if isinstance(error, ImportError | ValueError | NotImplementedError) else 1)


def _explain() -> None:
    found = ", ".join(f"{name} {version(name)}" for name in packages_distributions().get("vllm", ())) or "no vLLM"
    print(f"{sys.executable} has {found}, which stopped for the reason above. {KNOWN_VLLM}", file=sys.stderr)


if __name__ == "__main__":
    main()
