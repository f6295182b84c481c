"""The commands that solve: compare, solve and backends."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from svmqp.cli import reports
from svmqp.cli.options import (
    AsJson,
    BackendOptions,
    Data,
    FileOptions,
    Probability,
    ProblemOptions,
    Save,
    TrainingOptions,
    add_working_directory_to_path,
    expand_option_groups,
)
from svmqp.cli.terminal import exit_with_status, print_error, print_json, print_output

if TYPE_CHECKING:
    from svmqp.report.display import MulticlassSummary, SolutionSummary
    from svmqp.solving.options import SolverOptions
    from svmqp.solving.training_set import TrainingSet


@expand_option_groups
def compare(
    data: Data,
    problem_options: ProblemOptions,
    backend_options: BackendOptions,
    training_options: TrainingOptions,
    file_options: FileOptions,
    backends: Annotated[str, Option(metavar="A,B", help="See `svmqp backends`.")] = "primal,dual,smo",
    report: Annotated[Path | None, Option(metavar="DIR", help="Write a report with figures here.")] = None,
    as_json: AsJson = False,
) -> None:
    """Solve with several backends, and check that they agree."""
    from svmqp.solving.api import tighten_solution
    from svmqp.solving.compare import Comparison
    from svmqp.solving.compare import compare as compare_backends

    if report is not None:
        from svmqp.experiment.store import OutputDirectory

        OutputDirectory(report).check_writable()
    dataset = problem_options.read_dataset(data, training_options, file_options)
    problem = problem_options.build_problem(dataset)
    names = [name.strip() for name in backends.split(",") if name.strip()]
    options = _build_solver_options(backend_options, names)
    if not as_json:
        print_output(dataset.summary())
    solutions = compare_backends(
        problem,
        names,
        backend_options.tol,
        backend_options.time_limit,
        options=backend_options.parse_options(names),
        threads=backend_options.threads,
        trace=report is not None,
    ).solutions
    comparison = Comparison(problem, {name: tighten_solution(solutions[name], options[name]) for name in names})
    if as_json:
        print_json(comparison.to_dict())
    else:
        print_output(str(comparison))
    if report is not None:
        reports.report_comparison(comparison, dataset, report, backend_options, quiet=as_json)
    exit_with_status(comparison.agree)


@expand_option_groups
def solve(
    data: Data,
    problem_options: ProblemOptions,
    backend_options: BackendOptions,
    training_options: TrainingOptions,
    file_options: FileOptions,
    backend: Annotated[str, Option(help="See `svmqp backends`.")] = "auto",
    save: Save = None,
    probability: Probability = False,
    as_json: AsJson = False,
) -> None:
    """Train an SVM, and certify the solution."""
    from svmqp.solving.multiclass import TimeLimitError, build_training_set

    if save is not None:
        from svmqp.io.api import resolve_model_path

        resolve_model_path(save)  # an invalid path is reported before the solve, whose result would be lost
    dataset = problem_options.read_dataset(data, training_options, file_options, many_classes=True)
    options = _build_solver_options(backend_options, [backend])[backend]
    training_set = build_training_set(**problem_options.build_problem_arguments(dataset))
    if probability:
        from svmqp.model_selection.calibration import check_calibration_request

        check_calibration_request(training_set, saves_model=save is not None)
    if not as_json:
        print_output(dataset.summary())
    try:
        summary = _train(training_set, options)
    except TimeLimitError as error:  # the input is valid, so this has the exit status of an uncertified solve
        print_error(str(error))
        exit_with_status(False)
    text = summary.to_text()
    try:
        if save is not None and summary.model is not None:
            from svmqp.io import save_model

            model = summary.model
            message = f"Saved the model to {save}."
            if probability:
                from svmqp.model_selection.calibration import CALIBRATION_NOTE, fit_calibration

                model = replace(model, calibration=fit_calibration(training_set, options, training_options.seed))
                message += f"\n{CALIBRATION_NOTE}"
            save_model(model, save, dataset)
            text += f"\n{message}"
        elif save is not None:
            print_error("There is no model to save.")
    finally:  # a full disk must not lose the result too
        if as_json:
            print_json(summary.to_dict())
        else:
            print_output(text)
    exit_with_status(summary.is_successful)


def backends(as_json: AsJson = False) -> None:
    """List the backends, and the QP engines that are installed."""
    from svmqp.backends import describe_backends
    from svmqp.backends.qp.engines import list_engine_names
    from svmqp.utils.tables import Table, format_as_text

    summaries = describe_backends()
    engines = list_engine_names()
    if as_json:
        print_json({"backends": summaries, "engines": engines})
        return
    table = Table("", ["backend", "what it is"], list(summaries.items()), text_columns=2)
    engine_list = f"Engines, for primal:ENGINE and dual:ENGINE (piqp by default): {', '.join(engines)}."
    print_output(format_as_text([table, engine_list]))


def _build_solver_options(arguments: BackendOptions, backends: list[str]) -> dict[str, SolverOptions]:
    """Return the options of each backend. If one is a `module:name`, make the working directory importable."""
    from svmqp.backends.registry import BackendName
    from svmqp.solving.options import SolverOptions

    if any(BackendName.parse(name).is_import_path for name in backends):
        add_working_directory_to_path()
    common = SolverOptions(tol=arguments.tol, time_limit=arguments.time_limit, threads=arguments.threads)
    return {
        name: replace(common, backend=name, backend_options=values)
        for name, values in arguments.parse_options(backends).items()
    }


def _train(training_set: TrainingSet, options: SolverOptions) -> SolutionSummary | MulticlassSummary:
    """Solve the training set. A single problem is reported in full, and each of many in one row of a table."""
    from svmqp.models.multiclass import Scheme
    from svmqp.report.display import MulticlassSummary, SolutionSummary
    from svmqp.solving.api import solve_with_options, tighten_solution
    from svmqp.solving.fit_result import assemble_model
    from svmqp.solving.multiclass import solve_subproblems
    from svmqp.utils.parallel.deadline import Deadline

    if training_set.scheme == Scheme.SINGLE:
        return SolutionSummary(tighten_solution(solve_with_options(training_set.to_problem(), options), options))
    timer = Deadline()
    result = solve_subproblems(training_set, options)
    model = assemble_model(training_set, result)
    return MulticlassSummary(training_set, result, model, options.backend, options.tol, timer.elapsed)
