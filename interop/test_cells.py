"""Runs each operation on each model. What comes of it must be what the table in docs/reference/models.md says."""

import functools
import sys
import warnings
from pathlib import Path

import pytest

import yax_nb as yax
from interop.models import MODELS
from interop.operations import OPERATIONS, NotApplicable, Subject

PAGE = Path(__file__).parent.parent / "docs" / "reference" / "models.md"

# For each cell that is "refused" or "warned", a part of each of its messages. The page gives the cause.
MESSAGES = {(model, "tied"): ["also used outside the selection"] for model in ("whisper", "bart_generate")}


def documented():
    lines = [line for line in PAGE.read_text(encoding="utf-8").splitlines() if line.count("|") > 3]
    (_, *operations), _, *rows = ([cell.strip(" `") for cell in line.strip("|").split("|")] for line in lines)
    return {(model, name): cell for model, *cells in rows for name, cell in zip(operations, cells, strict=True)}


@functools.lru_cache(maxsize=1)
def subject(model):
    return Subject(MODELS[model])


def outcome(model, operation):
    """The cell's entry and what yax_nb said. A wrong result raises, with or without a warning."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("ignore")  # the libraries' own, on deprecations
        warnings.simplefilter("always", yax.YaxWarning)
        try:
            OPERATIONS[operation](subject(model))
        except NotApplicable:
            return "n/a", []
        except yax.YaxError as error:
            if (model, operation) not in MESSAGES:
                raise
            return "refused", [str(error)]
    said = [str(warning.message) for warning in caught if issubclass(warning.category, yax.YaxWarning)]
    return "warned" if said else "right", said


@pytest.mark.parametrize(
    ("model", "operation"),
    [
        pytest.param(model, operation, marks=[pytest.mark.gemma] if model.startswith("gemma") else [])
        for model in MODELS
        for operation in OPERATIONS
    ],
)
def test_cell(model, operation):
    assert model.startswith("gemma") or "gemma" not in sys.modules, "Gemma has patched Flax: use `python -m interop`"
    entry, said = outcome(model, operation)
    assert entry == documented().get((model, operation)), (
        f"docs/reference/models.md says otherwise. yax_nb said: {said}"
    )
    parts = MESSAGES.get((model, operation), [])
    assert [message for message in said if not any(part in message for part in parts)] == []
    assert [part for part in parts if not any(part in message for message in said)] == []


def test_the_table_has_these_cells():
    table = documented()
    assert list(table) == [(model, operation) for model in MODELS for operation in OPERATIONS]
    assert {cell for cell, entry in table.items() if entry in ("refused", "warned")} == MESSAGES.keys()
