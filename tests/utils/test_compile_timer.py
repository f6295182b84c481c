from types import SimpleNamespace

import pytest

from svmqp.utils import compile_timer
from svmqp.utils.numba.jit import jit


@pytest.mark.parametrize(("seconds", "messages"), [(600, 0), (0, 1)])
def test_compile_notice_is_logged_once_after_delay(monkeypatch, caplog, seconds, messages):
    monkeypatch.setattr(compile_timer, "_NOTICE_DELAY_SECONDS", seconds)
    notice = compile_timer._CompileNotice()
    event = SimpleNamespace(data={"dispatcher": SimpleNamespace(py_func=jit)})
    for _ in range(2):
        notice.on_start(event)
        if messages and notice._timer:
            notice._timer.join()
        notice.on_end(event)
    assert caplog.text.count("compiling") == messages


def test_timer_excludes_compilation(monkeypatch):
    fake_time = SimpleNamespace(perf_counter=lambda: fake_time.seconds, seconds=1.0)
    monkeypatch.setattr(compile_timer, "time", fake_time)
    timer = compile_timer._CompileTimer()
    readings = []
    for step in (timer.on_start, timer.on_start, timer.on_end, timer.on_end):
        step(None)
        fake_time.seconds += 10
        readings.append(timer.get_time_excluding_compilation())
    assert readings == [1, 1, 1, 11]
