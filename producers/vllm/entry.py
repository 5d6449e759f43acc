"""Runs vLLM's API server as it is, in vLLM's environment, and tells a refusal to start from a crash."""

import runpy
import signal
import sys
import traceback
from importlib.metadata import packages_distributions, version
from multiprocessing import resource_tracker

from schemas.compat.vllm import API_SERVER_MODULE
from schemas.errors import EXIT_FAILED, EXIT_REFUSED, KNOWN_VLLM


def main() -> None:
    keep_sigterm_blocked()
    try:
        runpy.run_module(API_SERVER_MODULE, run_name="__main__")
    except SystemExit as ending:
        if ending.code == EXIT_REFUSED:  # argparse exits with this code, after printing why.
            _print_vllm_version()
        raise
    except Exception as error:
        traceback.print_exception(error, limit=-1)
        if "sampling distribution replay" in str(error):  # vLLM's name for what --return-sampling-mask turns on.
            print("This vLLM cannot return the kept sets that sampling.top_p and top_k need.", file=sys.stderr)
        _print_vllm_version()
        # A worker's failure comes as a RuntimeError, whether another try would help or not.
        sys.exit(EXIT_REFUSED if isinstance(error, ImportError | ValueError | NotImplementedError) else EXIT_FAILED)


def keep_sigterm_blocked() -> None:
    """If SIGTERM is blocked, so that the engine can drain after a scheduler's signal, have it stay so in every process.

    `multiprocessing` unblocks it when it starts its resource tracker, which it does only once.
    """
    if signal.SIGTERM in signal.pthread_sigmask(signal.SIG_BLOCK, []):
        resource_tracker.ensure_running()
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])


def _print_vllm_version() -> None:
    found = ", ".join(f"{name} {version(name)}" for name in packages_distributions().get("vllm", ())) or "no vLLM"
    print(f"{sys.executable} has {found}, which stopped for the reason above. {KNOWN_VLLM}", file=sys.stderr)


if __name__ == "__main__":
    main()
