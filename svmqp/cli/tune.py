"""The command `svmqp tune`. It imports the solver only when it runs, so that `--help` is fast."""

from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from svmqp.cli.options import AsJson, Data, FileOptions, Save, TrainingOptions, expand_option_groups
from svmqp.cli.terminal import exit_with_status, print_json, print_output
from svmqp.cli.tune_options import GridOptions, SearchOptions

_EXIT_INTERRUPTED = 130


@expand_option_groups
def tune(
    data: Data,
    grid_options: GridOptions,
    search_options: SearchOptions,
    training_options: TrainingOptions,
    file_options: FileOptions,
    save: Save = None,
    report: Annotated[Path | None, Option(metavar="DIR", help="Write a report with the heat map here.")] = None,
    as_json: AsJson = False,
) -> None:
    """Select hyperparameters by cross-validation."""
    from svmqp.cli.tuner import Tuner
    from svmqp.io.api import resolve_model_path, save_model
    from svmqp.model_selection.calibration import CALIBRATION_NOTE
    from svmqp.report.tuning import StopReason
    from svmqp.utils.parallel import threads
    from svmqp.utils.tables import format_as_text

    # The destinations are checked first, so that no search is lost to them.
    if save is not None:
        resolve_model_path(save)
    if report is not None:
        from svmqp.experiment.store import OutputDirectory

        OutputDirectory(report).check_writable()
    with threads.limit_threads(search_options.threads):
        tuner = Tuner(data, grid_options, search_options, training_options, file_options, saves_model=save is not None)
        if not as_json:
            print_output(f"{tuner.dataset.summary()}\n{tuner.describe_method()}\n")
        result = tuner.fit_best_model(tuner.run_search())

    messages = []
    try:
        if save is not None and result.model is not None:
            save_model(result.model, save)
            messages.append(f"Saved the model to {save}.")
            if search_options.probability:
                messages.append(CALIBRATION_NOTE)
        if report is not None:
            messages.append(f"Wrote {result.write_report(tuner.dataset.name, tuner.dataset.summary(), report)}")
    finally:  # the result is printed even if the disk is full
        if as_json:
            print_json(result.to_dict())
        else:
            print_output(format_as_text([*result.build_text_blocks(), *messages]))
    if result.stopped_by == StopReason.INTERRUPT:
        raise Exit(_EXIT_INTERRUPTED)
    exit_with_status(result.meets_tol)
