"""`svmqp export`: writing a model or a QP for other tools."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from svmqp.cli.options import FileOptions, Overwrite, ProblemOptions, TrainingOptions, expand_option_groups
from svmqp.cli.terminal import print_output
from svmqp.utils.errors import InputError


class ExportFormat(StrEnum):
    LIBSVM = "libsvm"
    PRIMAL = "primal"
    DUAL = "dual"


@expand_option_groups
def export(
    source: Annotated[str, Argument(metavar="SOURCE", help="A saved model; or, for a QP, the data.")],
    output_path: Annotated[Path, Argument(metavar="FILE", help="For a QP, it ends in .mps, .npz or .mat.")],
    problem_options: ProblemOptions,
    training_options: TrainingOptions,
    file: FileOptions,
    form: Annotated[
        ExportFormat, Option("--as", help="A model for svm-predict, or the primal or dual QP.")
    ] = ExportFormat.LIBSVM,
    data: Annotated[str | None, Option(help="Also write these rows to FILE.input, for svm-predict.")] = None,
    overwrite: Overwrite = False,
) -> None:
    """Write a model for LIBSVM, or a QP for another solver.

    A saved model is written for svm-predict. A problem's primal or dual is written as MPS or as matrices.
    """
    from svmqp.io import export_qp
    from svmqp.utils.files import resolve_output_path

    if form == ExportFormat.LIBSVM:
        if output_path.suffix == ".mps":
            raise InputError(f"{output_path} is an MPS file, which holds a QP; add --as primal or --as dual.")
        if (problem_options, training_options) != (ProblemOptions(), TrainingOptions()):
            raise InputError("A saved model has its own kernel, C and rows; to export a QP, add --as primal or dual.")
        _export_model(Path(source), output_path, data, file, overwrite)
        return
    if data is not None:
        raise InputError("--data is for --as libsvm; a QP is posed on SOURCE.")
    resolve_output_path(output_path, overwrite, inputs=[source])
    dataset = problem_options.read_dataset(source, training_options, file)
    problem = problem_options.build_problem(dataset)
    variable_count = len(export_qp(problem, output_path, form.value, overwrite=overwrite)["q"])
    print_output(
        f"{dataset.summary()}\nProblem: {problem}\nWrote the {form} to {output_path}, in {variable_count:,} variables: "
        "minimise ½ xᵀPx + q·x subject to G x ≤ h, A x = b and lb ≤ x ≤ ub."
    )


def _export_model(model: Path, out: Path, data: str | None, file: FileOptions, overwrite: bool) -> None:
    from svmqp.io import load_model
    from svmqp.io.libsvm_export import get_input_path, write_libsvm_files

    if data is None:
        exported = write_libsvm_files(load_model(model), out, None, None, overwrite, inputs=[model])
    else:
        trained, dataset = file.load_model_and_data(model, data)
        exported = write_libsvm_files(trained, out, dataset.X, dataset.y, overwrite, inputs=[model, data])
        print_output(dataset.summary())
        if trained.layout.scaling is not None and not trained.kernel.is_linear:
            print_output(f"The exported model is right only on scaled rows, such as those in {get_input_path(out)}.")
    print_output(f"Wrote {out}. To use it: svm-predict {'DATA' if data is None else get_input_path(out)} {out} OUTPUT")
    for caution in exported.cautions:
        print_output(caution)
