import pytest

from svmqp.backends.registry import BackendName, get_backend
from svmqp.utils.errors import InputError


@pytest.mark.parametrize(
    ("text", "backend", "engine", "paths"),
    [
        (" SMO ", "smo", "", [None, None]),
        ("Dual:OSQP", "dual", "osqp", [None, None]),
        ("my.Module:Solver", "my.Module:Solver", "", ["my.Module:Solver", None]),
        ("PRIMAL:Mine:Engine", "primal", "Mine:Engine", [None, "Mine:Engine"]),
    ],
)
def test_parse_keeps_case_only_for_import_paths(text, backend, engine, paths):
    name = BackendName.parse(text)
    assert (name.backend, name.engine, name.plugin_paths) == (backend, engine, paths)
    assert name.is_import_path == any(paths)
    assert BackendName.parse(str(name)) == name


@pytest.mark.parametrize(("text", "options"), [("dual", {}), ("primal", {"engine": "OSQP"}), ("smo", {})])
def test_name_with_engine_equals_backend_name(text, options):
    assert str(BackendName.parse(text).with_engine_from(options)) == get_backend(text, options).name


def test_only_the_qp_backends_take_an_engine():
    with pytest.raises(InputError, match="only primal and dual"):
        get_backend("smo:osqp")
