import subprocess
import sys

SERVICE = """
import asyncio, logging, threading
from schemas.errors import RunError
from schemas.runtime.entrypoint import reporting_errors, service_command

def fail(where, kind=ValueError):
    raise kind(where + chr(27) + "[2J" + chr(0x202E))

async def in_a_callback():
    asyncio.get_running_loop().call_soon(fail, "callback")
    await asyncio.sleep(0)

@service_command
def main(config, run_dir):
    try:
        fail("logged")
    except ValueError:
        logging.getLogger("rollbus").warning("dropped", exc_info=True)
    asyncio.run(in_a_callback())
    thread = threading.Thread(target=fail, args=["thread"])
    thread.start()
    thread.join()
    try:
        with reporting_errors():
            fail("refused", RunError)
    finally:
        fail("uncaught")

main()
"""


def test_no_exception_brings_an_escape_code_into_a_services_log(tmp_path):
    log = subprocess.run([sys.executable, "-c", SERVICE, "--out", tmp_path], capture_output=True, text=True).stderr

    for where in "logged", "callback", "thread", "refused", "uncaught":
        assert f"{where}\\x1b[2J\\u202e" in log
    assert "\x1b" not in log
