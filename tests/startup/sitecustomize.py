"""Makes the many short-lived Python processes of the tests cheaper. `tests/conftest.py` puts it on their path.

Such a process mostly imports, and the garbage collector takes up to a third of its time, during the imports and again
at the exit. A service or a launcher sets its own thresholds once it has started, so it runs as it does for a user.
"""

import atexit
import gc

gc.set_threshold(200_000)
atexit.register(gc.freeze)
