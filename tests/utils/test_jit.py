import sys
from textwrap import dedent

import numpy as np
import pytest

from svmqp.utils.numba import jit

HEADER = "from svmqp.utils.numba.jit import jit\n"
CALLER = "from loops.inner import inner\nfrom loops.sizes import SIZE\n@jit\ndef outer():\n    return inner() + SIZE"


@pytest.fixture
def run_compiled_caller(tmp_path, run_script):
    """A package whose compiled function uses a callee and a constant from other files."""
    (directory := tmp_path / "loops").mkdir()
    (directory / "outer.py").write_text(HEADER + CALLER)

    def run(callee, constant, before=""):
        """Return the caller's result, and whether its code came from the cache."""
        (directory / "inner.py").write_text(f"{HEADER}@jit\ndef inner():\n    return {callee}")
        (directory / "sizes.py").write_text(f"SIZE = {constant}")
        script = f"{before}\nfrom loops.outer import outer\nprint(outer(), bool(outer.stats.cache_hits))"
        return run_script(script).stdout.strip()

    return run


@pytest.mark.parametrize(
    "statement", ["from loops.middle import TABLE", "from loops import middle\nTABLE = middle.TABLE"]
)
def test_cache_is_invalidated_by_indirect_import_without_compiled_code(tmp_path, run_script, statement):
    (directory := tmp_path / "loops").mkdir()
    (directory / "middle.py").write_text("from loops.source import (\n    TABLE,\n)")
    (directory / "outer.py").write_text(f"{HEADER}{statement}\n@jit\ndef outer():\n    return TABLE[0]")
    for value in ("1", "2"):
        (directory / "source.py").write_text(f"TABLE = ({value},)")
        assert run_script("from loops.outer import outer; print(outer())").stdout.strip() == value


def test_cache_is_used_until_callee_or_constant_changes(run_compiled_caller):
    assert [
        run_compiled_caller(1, 10),
        run_compiled_caller(1, 10),
        run_compiled_caller(2, 10),
        run_compiled_caller(2, 20),
    ] == ["11 False", "11 True", "12 False", "22 False"]


@pytest.mark.skipif(sys.platform != "linux", reason="it sets XDG_CACHE_HOME")
def test_read_only_cache_is_read_and_new_code_goes_to_user_cache(run_compiled_caller, tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path / "shared"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "user"))
    # File modes do not restrict root, so an audit hook denies the writes.
    deny_writes = dedent("""
        import os, sys
        def deny(event, arguments):
            is_write = event == "os.mkdir" or (event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR))
            if is_write and str(arguments[0]).startswith(os.environ["NUMBA_CACHE_DIR"]):
                raise PermissionError(13, "Permission denied")
        sys.addaudithook(deny)
    """)
    assert [run_compiled_caller(1, 10), run_compiled_caller(1, 10, deny_writes)] == ["11 False", "11 True"]
    assert [run_compiled_caller(2, 10, deny_writes), run_compiled_caller(2, 10, deny_writes)] == ["12 False", "12 True"]


def test_damaged_cache_file_is_recompiled(run_compiled_caller, tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path / "cache"))
    run_compiled_caller(1, 10)
    for path in (tmp_path / "cache").rglob("*.nbc"):
        path.write_bytes(path.read_bytes()[:100])
    assert run_compiled_caller(1, 10) == "11 False"


@pytest.mark.skipif(sys.platform == "win32", reason="it limits the size of files")
def test_full_disk_neither_fails_nor_loads_stale_code(run_compiled_caller):
    limit_file_size = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (3000, 3000))"
    assert [run_compiled_caller(1, 10), run_compiled_caller(2, 10, limit_file_size), run_compiled_caller(2, 10)] == [
        "11 False",
        "12 False",
        "12 False",
    ]


@jit.jit
def _scale(values, factor=2):
    return values * factor


@jit.jit
def _scale_with_literals(values):
    return _scale(values, 3) + _scale(values, factor=5) + _scale(values)


@jit.jit
def _reject_negative(value):
    if value < 0:
        raise ValueError("value is negative")
    return value


@jit.jit
def _call_reject_negative(value):
    return _reject_negative(value)


def test_callee_gets_no_machine_code_until_python_calls_it():
    values = np.arange(3.0)
    assert _scale_with_literals(values).tolist() == [0, 10, 20]
    assert not _scale.signatures
    assert _scale(values, 7).tolist() == [0, 7, 14]


def test_exception_of_callee_reaches_python():
    assert _call_reject_negative(1) == 1
    with pytest.raises(ValueError, match="value is negative"):
        _call_reject_negative(-1)


def test_callee_is_lowered_once_for_all_literals_and_processes(tmp_path, run_script, monkeypatch):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path / "cache"))
    (directory := tmp_path / "loops").mkdir()
    functions = {"fill(n)": "np.full(n, 1.5)", "first()": "fill(1).sum() + fill(2).sum()", "second()": "fill(4).sum()"}
    definitions = "".join(f"@jit\ndef {head}:\n    return {body}\n" for head, body in functions.items())
    (directory / "fills.py").write_text(f"import numpy as np\n{HEADER}{definitions}")

    def run(expressions):
        return run_script(f"from loops.fills import *\nprint({expressions})").stdout.strip()

    assert run("first(), fill(1)") == "4.5 [1.5]"
    (path,) = (tmp_path / "cache").rglob("fills.fill-*.ir")
    inode = path.stat().st_ino
    assert run("second(), fill(2)") == "6.0 [1.5 1.5]"
    assert path.stat().st_ino == inode


@pytest.mark.skipif(sys.platform == "win32", reason="needs an interval timer")
def test_interrupt_during_call_that_returns_tuple_is_keyboard_interrupt(run_script):
    script = """
        import signal
        import numpy as np
        from svmqp.kernels.cache import allocate_slot_table, clear_slot_table, reserve_slots

        table = allocate_slot_table(1)
        clear_slot_table(table, 1)
        rows = np.zeros(10**7, np.int64)
        reserve_slots(table, 1, rows)
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        try:
            signal.setitimer(signal.ITIMER_REAL, 0.05)
            while True:
                reserve_slots(table, 1, rows)
        except KeyboardInterrupt:
            print("interrupted")
    """
    assert run_script(script).stdout == "interrupted\n"


def test_cached_code_runs_without_importing_numbas_implementations(run_compiled_caller):
    probe = "import atexit, sys; atexit.register(lambda: print('numba.np.arraymath' in sys.modules))"
    assert run_compiled_caller(1, 10, probe).split() == ["11", "False", "True"]
    assert run_compiled_caller(1, 10, probe).split() == ["11", "True", "False"]
