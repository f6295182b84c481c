"""The progress bar."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn, TimeRemainingColumn

from svmqp.utils.compile_timer import compile_timer

_FIRST_LOG_SECONDS = 3.0
_MAX_LOG_INTERVAL_SECONDS = 60.0


@contextmanager
def show_progress(
    label: str,
    total: int,
    shown: bool = True,
    note: str = "",
    get_time: Callable[[], float] = compile_timer.get_time_excluding_compilation,
) -> Iterator[Callable[[int], None]]:
    """Print `note`, and yield a thread-safe function that advances the bar by a number of finished items.

    The default clock excludes compilation, which would inflate the estimate of the remaining time.
    """
    if not shown:
        yield lambda _: None
        return
    columns = label, BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), "spent,", TimeRemainingColumn(), "left"
    console = Console(stderr=True)
    if note:
        console.print(note, highlight=False)
    with Progress(
        *columns,
        console=console,
        refresh_per_second=2,
        speed_estimate_period=math.inf,
        get_time=get_time,
        disable=not total,
    ) as bar:
        console.show_cursor()  # Ctrl-C may end the command at once, with no chance to show it again
        task = bar.add_task("", total=total)
        bar.advance(task, 0)  # the speed is measured from the first step, which must be the start
        next_log_seconds = _FIRST_LOG_SECONDS

        def advance(item_count: int) -> None:
            """Advance the bar. If stderr is not a terminal, print a line at growing intervals."""
            nonlocal next_log_seconds
            bar.advance(task, item_count)
            if (
                not console.is_terminal
                and (elapsed := bar.tasks[0].elapsed or 0) > next_log_seconds
                and not bar.finished
            ):
                next_log_seconds = elapsed + min(elapsed, _MAX_LOG_INTERVAL_SECONDS)
                console.print(bar.get_renderable())

        yield advance
