"""Long calls say what they are doing, and can be stopped."""

import io
import signal
import sys
import threading
import time

import jax
import pytest

from liesel_dfd._jax import progress as module
from liesel_dfd._jax.interrupts import interruptibly
from liesel_dfd._jax.progress import counted, progress


def wait_for(text, capsys):
    seen = ""
    for _ in range(3000):
        if text in (seen := seen + capsys.readouterr().err):
            return
        time.sleep(0.01)
    pytest.fail(f"{text!r} is not in {seen!r}")


def test_the_innermost_step_is_shown_unless_the_outermost_is_hidden(monkeypatch, capsys):
    monkeypatch.setattr(module, "QUIET_SECONDS", 0)
    monkeypatch.setattr(module, "_LOG_SECONDS", 0.01)
    with progress("Fitting", show=False), progress("Calibrating"):
        time.sleep(0.05)
    assert capsys.readouterr().err == ""
    with progress("Fitting"):
        with progress("Calibrating"):
            wait_for("Calibrating [", capsys)
        for number in counted(range(2), "Curvature", "blocks"):
            wait_for(f"Curvature: {number}/2 blocks", capsys)
        with progress("Sampling", 2000, "draws") as step:
            step.advance(1500)
            wait_for("Sampling: 1,500/2,000 draws", capsys)
    with progress("Cross-validating", 4, "folds"), progress("Calibrating"):
        wait_for("Cross-validating, calibrating: 0/4 folds", capsys)


@pytest.mark.parametrize(
    ("traits", "redrawn"),
    [({}, False), ({"isatty": lambda _: True}, True), ({"__module__": "ipykernel.iostream"}, True)],
    ids=["log", "terminal", "notebook"],
)
def test_a_line_is_redrawn_only_where_that_replaces_it(traits, redrawn, monkeypatch):
    stream = type("Stream", (io.StringIO,), traits)()
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setattr(module, "QUIET_SECONDS", 0)
    monkeypatch.setattr(module, "_REFRESH_SECONDS", 0.001)
    with progress("Fitting"):
        for _ in range(3000):
            if stream.getvalue().count("Fitting") >= (3 if redrawn else 1):
                break
            time.sleep(0.01)
        time.sleep(0.05)
    text = stream.getvalue()
    if redrawn:
        assert text.count("\rFitting") >= 3 and "\n" not in text
    else:
        assert text.count("Fitting") == 1 and text.endswith("\n") and "\r" not in text


def test_an_interrupt_does_not_wait_for_a_call_that_ignores_it():
    released, finished = threading.Event(), threading.Event()

    def compile_for_long():
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        released.wait(30)
        finished.set()

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            interruptibly(compile_for_long)
        assert not finished.is_set()
    finally:
        released.set()
        signal.signal(signal.SIGINT, previous)


def test_the_other_thread_has_this_ones_precision_and_passes_errors_on():
    with jax.enable_x64():
        assert interruptibly(lambda: jax.config.jax_enable_x64)
    with pytest.raises(ZeroDivisionError):
        interruptibly(divmod, 1, 0)
