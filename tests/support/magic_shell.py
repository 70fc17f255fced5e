"""A real IPython shell with the extension loaded, for the tests of the magics."""

import contextlib

import pytest
from IPython.core.completer import provisionalcompleter
from IPython.core.error import UsageError
from IPython.core.interactiveshell import InteractiveShell
from IPython.utils.capture import capture_output
from traitlets.config import Config

MODEL = """
import flax.linen as nn, jax, jax.numpy as jnp, numpy as np

class Net(nn.Module):
    act: object = nn.relu

    @nn.compact
    def __call__(self, x, negate=False):
        x = self.act(nn.Dense(4, name="hidden")(x))
        return nn.Dense(10, name="head")(-x if negate else x)

model = Net()
x = np.linspace(-2, 2, 6, dtype="float32").reshape(2, 3)
variables = model.init(jax.random.key(0), x)
"""
# A warning is an error in the tests. With this mark it is printed, as in a notebook.
prints_warnings = pytest.mark.filterwarnings("default::yax_nb.YaxWarning")
TRACE = "mox = %yax trace model.apply(variables, x)"


class Notebook:
    def __init__(self, shell):
        self.shell, self.names = shell, shell.user_ns

    def __getitem__(self, name):
        return self.names[name]

    @contextlib.contextmanager
    def session(self):
        """Loads the extension, and afterwards forgets all that was done with it. A new shell is slow."""
        names = dict(self.names)
        self.names["x"] = names["x"].copy()  # a test may write to it
        self.shell.run_line_magic("load_ext", "yax_nb")
        try:
            yield self
        finally:
            self.shell.extension_manager.unload_extension("yax_nb")
            self.names.clear()
            self.names.update(names)

    def execute(self, cell):
        with capture_output(display=False) as self.printed:
            outcome = self.shell.run_cell(cell, store_history=True)
        return outcome

    def run(self, *cells):
        """The value of the last cell."""
        for cell in cells:
            outcome = self.execute(cell)
            outcome.raise_error()
        return outcome.result

    def refusal(self, cell):
        error = self.execute(cell).error_in_exec
        assert type(error) is UsageError, self.printed.stdout or error
        assert self.printed.stderr == f"UsageError: {error}\n"
        assert "Traceback" not in self.printed.stdout
        return str(error)

    def complete(self, typed):
        """The cell as each completion would leave it."""
        with provisionalcompleter():
            found = list(self.shell.Completer.completions(typed, len(typed)))
        return [typed[: each.start] + each.text for each in found]


@pytest.fixture(scope="module")
def notebook(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ipython")
    config = Config(HistoryManager={"enabled": False}, Completer={"use_jedi": False})
    shell = InteractiveShell.instance(config=config, ipython_dir=str(folder), colors="nocolor")
    try:
        book = Notebook(shell)
        book.run(MODEL)
        yield book
    finally:
        shell.reset()
        shell.cleanup()
        InteractiveShell.clear_instance()


@pytest.fixture
def bare(notebook, tmp_path):
    """Nothing has been traced."""
    with contextlib.chdir(tmp_path), notebook.session():
        yield notebook


@pytest.fixture
def book(bare):
    bare.run(TRACE)
    return bare
