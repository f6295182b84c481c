"""The commands that write reports: `run`, `report` and `explain`, and the option `--report` of `compare`."""

from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NoReturn

from typer import Argument, Option

from svmqp.cli.options import (
    AsJson,
    BackendOptions,
    Data,
    FileOptions,
    ProblemOptions,
    TrainingOptions,
    expand_option_groups,
)
from svmqp.cli.terminal import exit_with_status, print_error, print_json, print_output
from svmqp.utils.errors import InputError

if TYPE_CHECKING:
    from svmqp.data import Dataset
    from svmqp.solving.compare import Comparison


def run(
    experiment: Annotated[Path, Argument(metavar="EXPERIMENT.toml", help="The study's file.")],
    out: Annotated[Path, Option(metavar="DIR", help="The directory for the results and the report.")],
    jobs: Annotated[int, Option(help="The number of concurrent solves, up to the number of cores.")] = 1,
    scheduler: Annotated[str | None, Option(metavar="ADDRESS", help="Run on this Dask scheduler's workers.")] = None,
    data_dir: Annotated[
        Path | None, Option(metavar="DIR", help="The base of relative data paths; by default, the study's directory.")
    ] = None,
    retry: Annotated[bool, Option("--retry", help="Redo the runs that failed, or ran out of time or memory.")] = False,
) -> None:
    """Run a study and write its report.

    The runs that are already stored in DIR are reused.
    """
    from svmqp.experiment import runner
    from svmqp.report.sections.summary import summarize_study
    from svmqp.report.study import Study

    results = runner.run(experiment, out, jobs=jobs, scheduler=scheduler, data_dir=data_dir, retry=retry)
    statuses = Counter(each.status for each in results.runs)
    print_output(f"Runs: {', '.join(f'{count:,} {status}' for status, count in statuses.most_common())}.")
    print_output("\n".join(summarize_study(Study(results))))
    print_output(f"The report is {out / 'report.html'}.")
    exit_with_status(results.agree)


@expand_option_groups
def explain(
    data: Data,
    problem_options: ProblemOptions,
    training: TrainingOptions,
    file: FileOptions,
    report: Annotated[Path | None, Option(metavar="DIR", help="Write it here too, as a page and as LaTeX.")] = None,
    as_json: AsJson = False,
) -> None:
    """Work through a small problem, from its primal to the steps of SMO."""
    from svmqp.teaching.explain import explain

    if report is not None:
        from svmqp.experiment.store import OutputDirectory

        OutputDirectory(report).check_writable()
    dataset = problem_options.read_dataset(data, training, file)
    explanation = explain(problem_options.build_problem(dataset), feature_names=dataset.feature_names)
    if as_json:
        print_json(explanation.to_dict())
    else:
        print_output(f"{dataset.summary()}\n\n{explanation}")
    if report is not None:
        page = explanation.write_report(report, dataset.name)
        if not as_json:
            print_output(f"\nWrote {page}")
    exit_with_status(explanation.is_proved)


def report(
    directory: Annotated[Path, Argument(metavar="DIR", help="As given to `run --out` or `--report`.")],
    after: Annotated[Path | None, Argument(metavar="[AFTER]", help="A later study, to compare DIR with.")] = None,
    out: Annotated[Path | None, Option(metavar="DIR", help="Where to write; needed to compare two.")] = None,
) -> None:
    """Write a report from stored results, or compare two studies."""
    from svmqp.experiment import Results
    from svmqp.report.writing import write_report

    if after is not None:
        _report_changes(directory, after, out)
    results = Results.open(directory)
    if out is not None and out.resolve() != directory.resolve():
        _check_holds_no_study(out)
    print_output(f"Wrote {write_report(results, out or directory)}")
    if results.missing:
        print_output("The study is unfinished; repeat its `svmqp run` command to do the rest.")
    exit_with_status(results.agree)


def _report_changes(before: Path, after: Path, out: Path | None) -> NoReturn:
    from svmqp.experiment import Results
    from svmqp.report.changes import StudyChanges

    if out is None:
        raise InputError("To compare two studies, give a directory for the report with --out.")
    changes = StudyChanges(Results.open(before), Results.open(after))
    _check_holds_no_study(out)
    page = changes.write_report(out)
    for warning in changes.list_warnings():
        print_error(f"Warning: {warning}")
    print_output("\n".join([*changes.summarize(), f"Wrote {page}"]))
    exit_with_status(not changes.regressions)


def _check_holds_no_study(out: Path) -> None:
    from svmqp.experiment.store import Store

    if Store(out).exists():
        raise InputError(f"{out} holds a study, whose own report would be replaced; give --out another directory.")


def report_comparison(
    comparison: Comparison, dataset: Dataset, directory: Path, solving: BackendOptions, quiet: bool
) -> None:
    """Store a comparison as a study of one problem, and write its report. The curves are the solutions' own traces."""
    from svmqp.experiment import Results
    from svmqp.report.writing import write_report

    options = solving.parse_options(list(comparison.solutions))
    results = Results.from_comparison(
        comparison, dataset, options=options, time_limit=solving.time_limit, threads=solving.threads
    )
    results.save(directory)
    page = write_report(results, directory)
    if not quiet:
        print_output(f"Wrote {page}")
