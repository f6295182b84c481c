"""`svmqp compile`: filling numba's disk cache ahead of time."""

import logging
import time
from typing import Annotated

from typer import Option

from svmqp.cli.terminal import print_output
from svmqp.utils.errors import InputError


def compile(
    jobs: Annotated[int | None, Option(min=1, help="Processes at once. The default is one for each core.")] = None,
) -> None:
    """Compile every inner loop now, so that no later run has to.

    Run it once after installing, such as in a container image or on a cluster's shared file system.
    """
    from svmqp.utils.numba.disk_cache import find_writable_cache_directory
    from svmqp.utils.numba.scheduler import get_scheduler
    from svmqp.utils.progress import show_progress

    directory = find_writable_cache_directory()
    if directory is None:
        raise InputError("No cache directory is writable; set NUMBA_CACHE_DIR to one that is.")
    scheduler = get_scheduler()
    if jobs is not None:
        scheduler.worker_count = jobs - 1
    logging.getLogger("svmqp").setLevel(logging.ERROR)  # the progress bar replaces the notice about compiling
    entries = [unit for unit in scheduler.graph if unit.is_entry]
    with show_progress("Functions", len(entries), get_time=time.perf_counter) as advance_progress:
        for entry in entries:
            entry.compile()
            advance_progress(1)
    print_output(f"The compiled code is under {directory}.")
