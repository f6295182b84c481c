"""The engine `command`: an external program that reads an MPS file and writes its solution to a text file."""

import math
import os
import shlex
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from svmqp.backends.base import TIGHTENED
from svmqp.backends.progress import SolverTimer
from svmqp.backends.qp.mps import generate_mps
from svmqp.backends.qp.program import QP, Engine, EngineError, QPResult
from svmqp.utils.errors import InputError, build_unknown_name_error, is_system_error
from svmqp.utils.files import create_temporary_directory
from svmqp.utils.formatting import quote_value
from svmqp.utils.parallel import threads
from svmqp.utils.parallel.deadline import Deadline
from svmqp.utils.parallel.workers import describe_exit_code, run_program

_OPTION_NAMES = ("command", "version")
_MAX_LOG_TAIL_BYTES = 300
_SUCCESS_STATUSES = ("optimal", "solved")


class Command(Engine):
    """Runs the option `command`, with `{problem}`, `{solution}` and `{tolerance}` replaced in its arguments."""

    def __init__(self, deadline: Deadline | None = None, timer: SolverTimer | None = None) -> None:
        self._deadline = deadline or Deadline()
        self._timer = timer or SolverTimer()

    def get_settings(self, options: Mapping[str, Any], tighten: bool) -> dict[str, Any]:
        tolerance = TIGHTENED if tighten and self.accepts_tolerance(options) else "the program's own"
        return {"command": shlex.join(_parse_command(options)), "tolerance": tolerance}

    def accepts_tolerance(self, options: Mapping[str, Any]) -> bool:
        return any("{tolerance}" in argument for argument in _parse_command(options))

    def check_options(self, options: Mapping[str, Any]) -> None:
        _parse_command(options)

    def _bind_clocks(self, deadline: Deadline, timer: SolverTimer) -> Engine:
        return Command(deadline, timer)

    def solver(self, qp: QP, options: Mapping[str, Any]) -> Callable[[float | None], QPResult]:
        template = _parse_command(options)

        def solve(tolerance: float | None) -> QPResult:
            if tolerance is None and self.accepts_tolerance(options):
                raise InputError("With tighten=False there is no value for {tolerance}; remove it from the command.")
            with self._timer.paused(), create_temporary_directory() as directory:
                problem_path = directory / "problem.mps"
                solution_path = directory / "solution.txt"
                arguments = template
                for name, value in (("tolerance", tolerance), ("problem", problem_path), ("solution", solution_path)):
                    arguments = [argument.replace(f"{{{name}}}", str(value)) for argument in arguments]
                self._write_problem(qp, problem_path)
                self._run_command(arguments, directory / "log.txt")
                return _read_solution(qp, solution_path)

        return solve

    def _write_problem(self, qp: QP, path: Path) -> None:
        with path.open("w", encoding="ascii") as file:
            for text in generate_mps(qp):
                if self._deadline.remaining <= 0:
                    raise TimeoutError
                file.write(text)

    def _run_command(self, arguments: list[str], log_path: Path) -> None:
        """Run the program on the solver's timer. Raise TimeoutError at the deadline."""
        environment = os.environ | threads.build_thread_environment(threads.get_thread_count())
        with log_path.open("w+b") as log:
            try:
                with self._timer.running():
                    exit_code = run_program(arguments, environment, log, self._deadline)
            except OSError as error:
                if isinstance(error, TimeoutError) or is_system_error(error):
                    raise
                raise EngineError(f"the program {arguments[0]!r} could not be started: {error.strerror}") from None
            if exit_code != 0:
                log.seek(max(log.seek(0, os.SEEK_END) - _MAX_LOG_TAIL_BYTES, 0))
                last_lines = log.read().decode(errors="replace").strip().splitlines()[-1:]
                output = "".join(f", and its last output was {line.strip()!r}" for line in last_lines)
                raise EngineError(f"the program ended with {describe_exit_code(exit_code)}{output}")


def _parse_command(options: Mapping[str, Any]) -> list[str]:
    """Validate the options, and return the program and its arguments."""
    for name in options.keys() - set(_OPTION_NAMES):
        raise build_unknown_name_error("command option", name, _OPTION_NAMES)
    if "command" not in options:
        raise InputError('The engine command needs the option command, such as "my_solver {problem} {solution}".')
    command = options["command"]
    arguments = command
    if isinstance(command, str):
        try:
            arguments = shlex.split(command, posix=sys.platform != "win32")
        except ValueError as error:
            raise InputError(f"command={command!r} cannot be split into arguments: {error}.") from None
    if isinstance(arguments, list | tuple) and all(isinstance(each, str | os.PathLike) for each in arguments):
        texts = [os.fspath(argument) for argument in arguments]
        if all(any(placeholder in text for text in texts) for placeholder in ("{problem}", "{solution}")):
            return texts
    raise InputError(
        f"The option command must be a list of strings that contains {{problem}} and {{solution}}, not {command!r}; "
        'in a study, write command = [["my_solver", "{problem}", "{solution}"]].'
    )


def _read_solution(qp: QP, path: Path) -> QPResult:
    """Parse x, then optionally one dual value for each MPS row, and the optional keyword lines."""
    if not path.is_file():
        raise EngineError("the program wrote no solution file")
    numbers = []
    status = ""
    statistics: dict[str, float] = {}
    for line_number, line in enumerate(path.read_text(encoding="utf-8-sig", errors="replace").splitlines(), start=1):
        match line.split():
            case []:
                pass
            case [first, *_] if first.startswith("#"):
                pass
            case ["status", *words]:
                status = " ".join(words)
            case ["seconds" | "iterations" as keyword, text]:
                statistics[keyword] = _parse_number(text, line_number)
                if statistics[keyword] < 0:
                    raise EngineError(f"line {line_number} of the solution file has negative {keyword}")
            case _:
                numbers.append(_parse_number(line.strip(), line_number))

    variable_count = len(qp.q)
    row_count = len(qp.b) + len(qp.h)
    if len(numbers) not in (variable_count, variable_count + row_count):
        raise EngineError(
            f"the solution file has {len(numbers):,} numbers, not {variable_count:,} for x, "
            f"or {variable_count + row_count:,} with the dual values"
        )
    x, row_duals = np.split(np.array(numbers), [variable_count])
    equality = inequality = bound = None
    if len(row_duals) == row_count:
        equality = -row_duals[: len(qp.b)]
        inequality = row_duals[len(qp.b) :]
        bound = qp.P @ x + qp.q + qp.A.T @ equality - qp.G.T @ inequality
    return QPResult(
        x,
        equality,
        inequality,
        bound,
        claim=status,
        claims_optimal=status.lower() in _SUCCESS_STATUSES if status else None,
        iterations=int(statistics["iterations"]) if "iterations" in statistics else None,
        solver_seconds=statistics.get("seconds"),
    )


def _parse_number(text: str, line_number: int) -> float:
    try:
        value = float(text.lower().replace("d", "e"))  # Fortran writes exponents with D
    except ValueError:
        value = math.nan
    if not math.isfinite(value):
        raise EngineError(f"line {line_number} of the solution file is {quote_value(text)}, not a finite number")
    return value
