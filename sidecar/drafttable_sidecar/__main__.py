"""The sidecar container's first process. It restarts the controller, and ends only when told to.

If the container exited, the model's pod would turn NotReady. So this needs only the standard library.
"""

import logging
import os
import signal
import subprocess
import sys
import time

from drafttable.logs import configure_logging

LONGEST_PAUSE_S = 30


def main() -> None:
    for each in (signal.SIGTERM, signal.SIGINT):
        signal.signal(each, lambda *_: sys.exit(0))
    configure_logging()
    logger = logging.getLogger("drafttable_sidecar")
    # numpy would start a thread for each of the node's cores.
    env = {**os.environ, "OPENBLAS_NUM_THREADS": "1"}
    pause_s = 0.5
    while True:
        started = time.monotonic()
        try:
            ended = subprocess.call([sys.executable, "-m", "drafttable_sidecar.worker", *sys.argv[1:]], env=env)
        except OSError as error:
            ended = error.errno or 1
        pause_s = 1 if time.monotonic() - started > LONGEST_PAUSE_S else min(2 * pause_s, LONGEST_PAUSE_S)
        logger.error("the controller ended with code %d; restarting it in %.0f s", ended, pause_s)
        time.sleep(pause_s)


if __name__ == "__main__":
    main()
