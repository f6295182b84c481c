"""Run the studies that ship, and put their Markdown reports in reports/.

python experiments/remake.py [STUDY ...] [--keep DIR] [--data-dir DIR]
"""

import argparse
import re
import shutil
import tempfile
import time
from pathlib import Path

from findings import duality, engines, libsvm_sets, path_in_c, scaling, smo_anatomy

import svmqp
from svmqp.report.sections import SECTIONS

EXPERIMENTS = Path(__file__).resolve().parent
REPORTS = EXPERIMENTS.parent / "reports"
STUDIES = {
    "duality": duality.SECTIONS,
    "path_in_c": path_in_c.SECTIONS,
    "engines": engines.SECTIONS,
    "scaling": scaling.SECTIONS,
    "smo_anatomy": smo_anatomy.SECTIONS,
    "first_order": SECTIONS,
}
"""The sections of each study that needs no download."""
STUDIES_WITH_EXTERNAL_DATA = {"libsvm_sets": libsvm_sets.SECTIONS}
UNPUBLISHED = (".svmqp", "report.html", "report.tex", "*.pdf", "text")
"""The files that are not committed. report.html embeds BokehJS, and the PDF figures duplicate the SVG ones."""


def remake_report(study: str, directory: Path, data_dir: Path | None) -> None:
    start = time.monotonic()
    results = svmqp.run(EXPERIMENTS / f"{study}.toml", directory, data_dir=data_dir, report=False)
    svmqp.write_report(results, directory, (STUDIES | STUDIES_WITH_EXTERNAL_DATA).get(study, SECTIONS))
    published = REPORTS / study
    shutil.rmtree(published, ignore_errors=True)
    shutil.copytree(directory, published, ignore=shutil.ignore_patterns(*UNPUBLISHED))
    for name in list_quoted_files(study):
        (published / name).parent.mkdir(exist_ok=True)
        shutil.copyfile(directory / name, published / name)
    print(f"Wrote {published / 'report.md'} in {time.monotonic() - start:.0f} s")


def list_quoted_files(study: str) -> list[str]:
    """Return the tables, findings and PDF figures that the study's LaTeX file inputs, if it has one."""
    section = EXPERIMENTS / f"{study}.tex"
    source = section.read_text(encoding="utf-8") if section.exists() else ""
    quoted = re.findall(r"\\(input|includegraphics)\{(.*?)\}", source)
    return [name + (".tex" if command == "input" else ".pdf") for command, name in quoted]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("studies", nargs="*", metavar="STUDY", help=f"By default: {', '.join(STUDIES)}.")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="Keep the runs, HTML pages and PDF figures here.")
    parser.add_argument("--data-dir", type=Path, metavar="DIR", help="The data of libsvm_sets; adds it to the default.")
    arguments = parser.parse_args()
    known = sorted(path.stem for path in EXPERIMENTS.glob("*.toml"))
    for study in set(arguments.studies) - set(known):
        parser.error(f"there is no study {study!r}; choose from {', '.join(known)}")
    default_studies = STUDIES | STUDIES_WITH_EXTERNAL_DATA if arguments.data_dir else STUDIES
    with tempfile.TemporaryDirectory() as temporary_directory:
        for study in arguments.studies or default_studies:
            remake_report(study, (arguments.keep or Path(temporary_directory)) / study, arguments.data_dir)


if __name__ == "__main__":
    main()
