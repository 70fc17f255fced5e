"""What `%yax memory`, `%yax collectives` and `%yax fit` say in words."""

from typing import Any

from yax_nb._analyse.fitting.cures import REMAT, Cures
from yax_nb._analyse.fitting.fit import Attempt, binary
from yax_nb._query.selection import select
from yax_nb._tree.nodes import Mox
from yax_nb._tree.text import size


def memory_summary(rows: Any, mox: Mox) -> tuple[str, str]:
    """Returns the totals with the cure for the largest row, and the column that the rows are sorted by."""
    column = next(name for name in ("peak_bytes", "saved_bytes", "param_bytes") if name in rows)
    saved = f", and {size(int(rows.saved_bytes.sum()))} saved for the backward pass" if "saved_bytes" in rows else ""
    lines = [f"{size(int(rows.param_bytes.sum()))} of weights{saved}."]
    if column == "peak_bytes":
        needed, scratch = size(rows.attrs["needed_bytes"]), size(rows.attrs["scratch_bytes"])
        lines.append(f"XLA plans {needed} on each {rows.attrs['device']}, of which {scratch} are scratch.")
    if column != "param_bytes" and rows[column].iloc[0]:
        cures, largest = Cures(mox), rows.iloc[0]
        names = (name for name in cures.of(select(largest.xpath, mox)[0]) if name != REMAT or "saved_bytes" in rows)
        if name := next(names, None):
            rule = f"{cures.query(cures.blocks) if name == REMAT else '/*'} -> {name}()"
            lines.append(
                f"The most is in {largest.path or 'the top level'}. The `%%yax` rule `{rule}` would lower that."
            )
    return "\n".join(lines), column


def transfers_summary(rows: Any) -> str:
    """Returns the total and the largest transfer, from the DataFrame of `collectives`."""
    if not len(rows):
        return "The program moves nothing between devices."
    totals, first = rows["bytes"] * rows["repeat"].fillna(1), rows.iloc[0]
    return (
        f"{len(rows):,} transfer{'s' if len(rows) > 1 else ''}, {size(int(totals.sum()))} in all on each device. "
        f"The most is the {first.kind} of {size(int(totals.iloc[0]))} in {first.path or 'the top level'}, along "
        f"{' and '.join(first['axes']) or 'no axis'}."
    )


def fit_summary(attempts: list[Attempt], budget: int, options: str) -> str:
    """Returns the plan, and the cell that makes its edits. `options` go on that cell's first line."""
    first, last = attempts[0], attempts[-1]
    lines = [f"XLA's plan for each {last.program.device}, with a budget of {binary(budget)}:"]
    lines += (f"{binary(each.program.needed):>12}  {'' if each is first else '+ '}{each.change}" for each in attempts)
    if last is first:
        return "\n".join([*lines, "It fits as it is."])
    rules = (f"{edit.query} -> {edit.recipe.label}()" for edit in last.mox.edits[len(first.mox.edits) :])
    return "\n".join([*lines, "", f"%%yax {options}", *rules])
