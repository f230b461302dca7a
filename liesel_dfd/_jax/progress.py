"""Says on stderr what a long call is doing: one line that is redrawn, or in a log, a few."""

import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from threading import Event, Thread

from tqdm import tqdm

QUIET_SECONDS = 2.0
_REFRESH_SECONDS = 0.5
_LOG_SECONDS = 30.0


@dataclass(eq=False)
class Step:
    """A piece of work. With a `total`, it is shown as a bar that is `done` units full."""

    name: str
    total: int | None
    unit: str
    done: int = 0
    inherited: int = 0
    began: float = field(default_factory=time.perf_counter)

    def advance(self, count: int = 1) -> None:
        self.done += count

    def resume(self, done: int) -> None:
        """Count work that was done before the clock started."""
        self.done = self.inherited = done


_OPEN: ContextVar[list[Step] | None] = ContextVar("open_steps", default=None)


@contextmanager
def progress(
    name: str, total: int | None = None, unit: str = "it", show: bool = True
) -> Iterator[Step]:
    """Mark a block or, as a decorator, a function as a step.

    Steps inside it share its line, which appears after two seconds if the outermost is shown.
    """
    step, outer = Step(name, total, unit), _OPEN.get()
    if outer is not None:
        outer.append(step)
        try:
            yield step
        finally:
            outer.remove(step)
        return
    steps, ended = [step], Event()
    # A thread of its own keeps the clock running while XLA compiles.
    painter = Thread(target=_paint, args=(steps, ended), daemon=True)
    if show:
        painter.start()
    token = _OPEN.set(steps)
    try:
        yield step
    finally:
        _OPEN.reset(token)
        ended.set()
        if show:
            painter.join()


def counted[Item](items: Sequence[Item], name: str, unit: str) -> Iterator[Item]:
    """Show a loop on the line of the step that it is part of, if there is one."""
    if _OPEN.get() is None:
        yield from items
        return
    with progress(name, len(items), unit) as step:
        for item in items:
            yield item
            step.advance()


def _paint(steps: list[Step], ended: Event) -> None:
    if ended.wait(QUIET_SECONDS):
        return
    # A notebook is no terminal, but it too redraws a line after a carriage return.
    if sys.stderr.isatty() or type(sys.stderr).__module__.startswith("ipykernel"):
        with tqdm(desc=_line(steps), bar_format="{desc}", leave=False) as bar:
            while not ended.wait(_REFRESH_SECONDS):
                bar.set_description_str(_line(steps))
        return
    while not ended.is_set():
        print(_line(steps), file=sys.stderr, flush=True)
        ended.wait(_LOG_SECONDS)


def _line(steps: list[Step]) -> str:
    steps = steps.copy()
    bar = next((step for step in reversed(steps) if step.total), None)
    # The outermost step, such as a whole fit, says least, unless it is the one that is counted.
    named = steps if bar is steps[0] else steps[1:] or steps
    names = list(dict.fromkeys(step.name for step in named))
    title = ", ".join([names[0], *map(str.lower, names[1:])])
    if bar is None:
        return f"{title} [{tqdm.format_interval(time.perf_counter() - steps[0].began)}]"
    layout = "{desc}: {n:,}/{total:,} {unit} |{bar:12}| [{elapsed}<{remaining}]"
    seconds = time.perf_counter() - bar.began
    return tqdm.format_meter(
        bar.done,
        bar.total,
        seconds,
        prefix=title,
        unit=bar.unit,
        bar_format=layout,
        initial=bar.inherited,
    )
