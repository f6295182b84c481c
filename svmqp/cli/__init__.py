"""The `svmqp` command. Each command imports what it needs only when it runs, so that `--help` is instant."""

import gc
import inspect
import io
import signal
import sys
import warnings
from typing import Annotated

import typer

from svmqp.cli import export, precompile, predict, reports, solving, tune, verify
from svmqp.cli import reports as run
from svmqp.cli.terminal import EXIT_BAD_INPUT, print_error, print_output, tolerate_closed_pipe
from svmqp.utils.errors import InputError

app = typer.Typer(
    help="Solve one SVM in several ways, and prove how close each came.",
    epilog="Exit status: 0 if every answer is certified and they agree, 1 if not, and 2 for bad input.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (
    solving.compare,
    solving.solve,
    tune.tune,
    reports.explain,
    solving.backends,
    predict.predict,
    verify.verify,
    export.export,
    run.run,
    reports.report,
    precompile.compile,
):
    # Without an explicit short_help, the list of commands truncates each summary to one line.
    app.command(short_help=inspect.cleandoc(command.__doc__ or "").partition("\n")[0])(command)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        print_output(f"svmqp {version('svmqp')}")
        raise typer.Exit


@app.callback()
def _declare_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version and exit.")
    ] = False,
) -> None:
    pass


def _is_out_of_memory(error: Exception) -> bool:
    """Under an address-space limit, the allocation that fails may be a thread's stack or a shared library."""
    messages = ("can't start new thread", "failed to map segment", "cannot allocate memory")
    return isinstance(error, MemoryError) or any(message in str(error).lower() for message in messages)


def main() -> None:
    # Python's own SIGINT handler would wait for a QP engine to return. Atomic writes still clean up.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    warnings.showwarning = lambda message, *_, **__: print_error(str(message))  # omits the source line
    gc.set_threshold(100_000)  # imports allocate many objects and create little garbage
    try:
        with tolerate_closed_pipe():
            app(prog_name="svmqp")
    except InputError as error:
        print_error(str(error))
        sys.exit(EXIT_BAD_INPUT)
    except OSError as error:
        print_error(f"{error.filename}: {error.strerror}." if error.filename else str(error))
        sys.exit(EXIT_BAD_INPUT)
    except (MemoryError, RuntimeError, ImportError) as error:
        if not _is_out_of_memory(error):
            raise
        print_error("Out of memory; use fewer rows or features, or raise the memory limit of this process.")
        sys.exit(EXIT_BAD_INPUT)
    finally:
        gc.freeze()  # skips the collection at exit
