"""Every example in the README and the docs runs.

A page's blocks run in order, in one temporary directory. A block that starts with a comment naming a file is saved
under that name, and a saved `test_*.py` is run by pytest. Of a `bash` block, the lines that call svmqp are run.
A `csv` or `text` block is saved under the name after its language, and each line of an `output` block must have been
printed by the command before it.
"""

import inspect
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

import svmqp

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def extract_code_blocks(page):
    pattern = r"^```(python|bash|toml|output|(?:csv|text) \S+)\n(.*?)^```"
    return re.findall(pattern, page.read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL)


def run_pytest(path):
    command = [sys.executable, "-P", "-m", "pytest", "-q", "-p", "no:cacheprovider", path]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout + process.stderr


@pytest.mark.parametrize("page", [page for page in PAGES if extract_code_blocks(page)], ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch, run):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "agg")
    namespace = {"__name__": "__main__"}
    printed = ""
    for language, code in extract_code_blocks(page):
        saved = re.match(r"# (\w+\.(?:py|toml))\n", code)
        if saved:
            Path(saved[1]).write_text(code, encoding="utf-8")
        if saved and saved[1].startswith("test_"):
            run_pytest(saved[1])
        elif language == "python":
            exec(compile(code, page.name, "exec"), namespace)
        elif " " in language:
            (path := Path(language.split()[1])).parent.mkdir(exist_ok=True)
            path.write_text(code, encoding="utf-8")
        elif language == "output":
            assert set(code.splitlines()) <= {"", *printed.splitlines()}
        elif language == "bash":
            for line in code.splitlines():
                if command := re.search(r"(?:^|uv run )svmqp (.*)", line):
                    status = int(line.partition("# exits with ")[2][:1] or 0)
                    outcome = run("", *shlex.split(command[1], comments=True))
                    assert outcome.status == status, outcome.out + outcome.err
                    assert "Traceback" not in outcome.err
                    printed = outcome.out


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_resolve(page):
    for target in re.findall(r"\]\((?!https?:)([^)]+)\)", page.read_text(encoding="utf-8")):
        path, _, anchor = target.partition("#")
        linked = page.parent / path if path else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings], target


def test_example_backend_is_under_thirty_lines():
    (_, backend), *_ = extract_code_blocks(ROOT / "docs" / "plugins.md")
    assert "svmqp.Backend" in backend
    assert len(backend.splitlines()) < 30


def test_example_kind_is_under_thirty_lines():
    (kind,) = [code for _, code in extract_code_blocks(ROOT / "docs" / "kinds.md") if "svmqp.Kind" in code]
    assert len(kind.splitlines()) < 30


def test_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []


@pytest.mark.parametrize(
    ("name", "page"),
    [(name, "solving.md") for name in ("Problem", "solve", "solve_path", "compare")] + [("certify", "certificate.md")],
)
def test_page_names_every_argument(name, page):
    text = (ROOT / "docs" / page).read_text(encoding="utf-8")
    arguments = inspect.signature(getattr(svmqp, name)).parameters.keys() - {"problem"}
    assert {argument for argument in arguments if f"`{argument}`" not in text} == set()
