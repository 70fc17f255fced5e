"""Types each row of the README's first table into a `%%yax` cell, and measures what the row says that it gives.

The rules and the figures are read from the README. The words around a figure choose its measure.
This prints the times; `make interop-readme` asserts the other figures.
"""

import functools
import re
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
from IPython.core.interactiveshell import InteractiveShell
from IPython.utils.capture import capture_output
from traitlets.config import Config

from benchmarks import attention, rolling
from benchmarks.timing import fresh, in_turn, report
from benchmarks.weights import KEY, Compiled, Wide, adapter_step, distilgpt2, ratio, size

README = Path(__file__).parents[1] / "README.md"
NUMBER = re.compile(r"\d+(?:\.\d+)?")


class Row(NamedTuple):
    rules: list[str]
    model: str
    figures: dict[str, str]  # each as printed, by its clause with N in its place


def rows():
    table = next(part for part in README.read_text(encoding="utf-8").split("\n\n") if part.startswith("|"))
    for line in table.splitlines()[2:]:
        rules, model, gives = (cell.strip() for cell in line.strip("|").split("|"))
        clauses = gives.partition(" ([")[0].split(", ")  # without a link at the end
        figures = {NUMBER.sub("N", clause): NUMBER.search(clause)[0] for clause in clauses}
        yield Row(re.findall("`(.+?)`", rules), model, figures)


def wide(layers, batch):
    model, x = Wide(layers), jax.random.normal(KEY, (batch, 2048))
    return model.apply, jax.jit(model.init)(KEY, x), x


# Each gives a function, its weights and its input.
MODELS = {
    "distilgpt2": distilgpt2,
    "12 wide Dense layers": lambda: wide(12, batch=4),
    "a small GPT-2 at 4,096 tokens": lambda: attention.gpt2(4096),
    "a GPT-2 of 80 layers": rolling.gpt2,
    "4 wide Dense layers": lambda: wide(4, batch=256),
}


class Cell:
    """A row on its model. `tuned` is the result of its cell."""

    def __init__(self, row):
        self.rules = row.rules
        self.fn, self.weights, self.x = MODELS[row.model]()
        self.tuned = self.run(self.rules)

    def run(self, rules):
        shell = InteractiveShell.instance(config=Config(HistoryManager={"enabled": False}))
        shell.run_line_magic("reload_ext", "yax_nb")
        shell.push({"fn": fresh(self.fn), "weights": self.weights, "x": self.x})
        with capture_output():  # its progress bar
            shell.run_cell_magic("yax", "-o tuned --no-run fn(weights, x)", "\n".join(rules))
        return shell.user_ns["tuned"]

    def edited(self, transform=fresh):
        return Compiled(transform(self.tuned.mox), self.tuned.weights, self.x)

    def original(self, transform=fresh):
        return Compiled(transform(self.fn), self.weights, self.x)


def kernel_bytes(cell):
    """Of the arrays that the edit adds, over those that it drops."""
    old, new = ({id(w): w for w in jax.tree.leaves(tree)} for tree in (cell.weights, cell.tuned.weights))
    return size([new[key] for key in new.keys() - old]) / size([old[key] for key in old.keys() - new])


def model_bytes(cell):
    return size(cell.tuned.weights) / size(cell.weights)


def perplexity(cell):
    return float(jnp.exp(cell.edited()() - cell.original()()))


def training_steps(cell):
    """With all the rules, and with only the last, which adds the adapters."""
    return [adapter_step(each.mox, each.weights, cell.x) for each in (cell.tuned, cell.run(cell.rules[-1:]))]


def step_memory(cell):
    ours, alone = training_steps(cell)
    return ours.memory / alone.memory


def step_time(cell):
    return ratio(*training_steps(cell))


def gradient_scratch(cell):
    ours, plain = cell.edited(attention.gradient), cell.original(attention.gradient)
    return attention.scratch(ours.run) / attention.scratch(plain.run)


def flops(cell):
    return cell.tuned.report.after.flops / cell.tuned.report.before.flops


def speed(cell):
    return 1 / ratio(cell.edited(), cell.original())


@functools.cache
def first_gradient(cell):
    """The CPU time of the cell, and of then tracing and compiling its gradient, over that for the original's."""

    def original():
        jax.clear_caches()
        cell.original(jax.value_and_grad)

    def edit():
        jax.clear_caches()
        cell.tuned = cell.run(cell.rules)

    plain, editing, compiling = in_turn(original, edit, lambda: cell.edited(jax.value_and_grad))
    return editing / plain, compiling / plain


def compile_time(cell):
    return first_gradient(cell)[1]


def edit_and_compile_time(cell):
    return sum(first_gradient(cell))


EXACT = {
    "those kernels in N of the bytes": kernel_bytes,
    "the model in N": model_bytes,
    "at N times the perplexity": perplexity,
    "a training step in N of the memory planned for LoRA alone": step_memory,
    "a gradient in N of the planned scratch memory": gradient_scratch,
    "N of the FLOPs": flops,
}
# Each with its target.
TIMES = {
    "at N times its time": (step_time, {}),
    "a gradient traced and compiled in N of the time": (compile_time, {"at_most": 0.2}),
    "or N counting the cell itself": (edit_and_compile_time, {"at_most": 0.4}),
    "at N times the speed": (speed, {"at_least": 2}),
}


if __name__ == "__main__":
    for row in rows():
        if clauses := [clause for clause in row.figures if clause not in EXACT]:
            print(f"{row.model}: {'; '.join(row.rules)}")
            cell = Cell(row)
            for clause in clauses:
                measure, target = TIMES[clause]
                report(f"  {clause}", measure(cell), **target, detail=f"the README says {row.figures[clause]}")
