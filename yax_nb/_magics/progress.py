"""A progress bar that appears only once the work has proved long."""

import contextlib
import itertools
import sys
import threading
from collections.abc import Callable, Iterator

from IPython import get_ipython
from IPython.display import DisplayHandle, display
from tqdm import tqdm

DELAY = 1.0  # seconds


class _Output:
    """A file for tqdm that overwrites one output.

    A stream would leave each state of the bar in an executed notebook.
    """

    encoding = "utf-8"
    _handle: DisplayHandle | None = None

    def write(self, text: str) -> None:
        if not text:
            return
        bundle = {"text/plain": text.strip()}
        if self._handle is None:
            self._handle = display(bundle, raw=True, display_id=True)
        else:
            self._handle.update(bundle, raw=True)

    def flush(self) -> None:
        """Does nothing, but tqdm expects it of a file."""


@contextlib.contextmanager
def working(what: str) -> Iterator[None]:
    """Shows a running clock for work that has no stages, if there is a notebook or a terminal to see it."""
    is_watched = _is_in_kernel() or sys.stdout.isatty()
    with stages(1, "{desc} [{elapsed}]") if is_watched else contextlib.nullcontext(str) as begin:
        begin(what)
        yield


def _is_in_kernel() -> bool:
    return hasattr(get_ipython(), "kernel")


@contextlib.contextmanager
def stages(total: int, layout: str = "{desc:31} |{bar:20}| {n}/{total} [{elapsed}]") -> Iterator[Callable[[str], None]]:
    """Gives a function to call with the name of each stage as it begins."""
    bar = tqdm(
        total=total,
        file=_Output() if _is_in_kernel() else sys.stdout,
        delay=DELAY,
        leave=False,
        miniters=0,
        bar_format=layout,
    )
    done = threading.Event()
    steps = itertools.chain([0], itertools.repeat(1))  # when the first stage begins, none has ended

    def begin(stage: str) -> None:
        bar.desc = stage
        bar.update(next(steps))

    def tick() -> None:  # one compilation can take minutes
        while not done.wait(DELAY):
            bar.update(0)

    ticker = threading.Thread(target=tick, daemon=True)
    ticker.start()
    try:
        yield begin
    finally:
        done.set()
        ticker.join()
        bar.close()
