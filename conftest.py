import pytest


@pytest.fixture(autouse=True)
def _run_doctest_in_temporary_directory(request):
    """The examples in docstrings write files."""
    if isinstance(request.node, pytest.DoctestItem):
        request.getfixturevalue("monkeypatch").chdir(request.getfixturevalue("tmp_path"))
