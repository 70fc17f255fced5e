// The keys of the ARIA tree grid pattern, with the focus on rows.

import type { Line, Store } from "./store";

/** A click, Enter or Space. With `adding`, the row joins the selection or leaves it. */
export function activate(store: Store, line: Line, adding: boolean): void {
  const { key, kind } = line.row;
  if (kind === "more" || kind === "range") return store.setOpen(line.row, !line.open);
  const others = store.picked.filter((other) => other !== key);
  store.pick(!adding ? [key] : others.length < store.picked.length ? others : [...others, key]);
}

/** Returns whether the key meant something. */
export function press(store: Store, event: KeyboardEvent, pageSize: number): boolean {
  const { lines } = store;
  const index = lines.findIndex((line) => line.row.key === store.cursor);
  const line = lines[index];
  if (!line || event.altKey || (event.shiftKey && event.key === "Enter")) return false;
  const go = (to: number) => store.moveTo(lines[Math.max(0, Math.min(lines.length - 1, to))]);
  const actions: Record<string, () => void> = {
    ArrowDown: () => go(index + 1),
    ArrowUp: () => go(index - 1),
    PageDown: () => go(index + pageSize),
    PageUp: () => go(index - pageSize),
    Home: () => go(0),
    End: () => go(lines.length),
    ArrowRight: () => (line.open ? go(line.loading ? index : index + 1) : store.setOpen(line.row, true)),
    ArrowLeft: () => (line.open ? store.setOpen(line.row, false) : store.moveTo(line.parent)),
    Enter: () => activate(store, line, false),
    " ": () => activate(store, line, event.ctrlKey || event.shiftKey),
    "*": () => lines.forEach((other) => other.parent === line.parent && !other.open && store.setOpen(other.row, true)),
  };
  actions[event.key]?.();
  return event.key in actions;
}

/**
 * Keeps keys from the notebook, where `b` adds a cell and `x` cuts one. Saving and running still work.
 * Returns a function that undoes it.
 */
export function keepKeys(root: HTMLElement, queryBox: HTMLElement): () => void {
  const isOurs = (event: KeyboardEvent) => {
    const saves = (event.ctrlKey || event.metaKey) && event.key === "s";
    const runs = event.shiftKey && event.key === "Enter" && event.target !== queryBox;
    return !saves && !runs;
  };
  // JupyterLab listens as a key bubbles up. Notebook 7 listens on its way down, but heeds this attribute,
  // which must be on the focused element itself.
  const flag = (event: KeyboardEvent) => {
    const target = event.target as Element;
    if (root.contains(target)) target.toggleAttribute("data-lm-suppress-shortcuts", isOurs(event));
  };
  root.addEventListener("keydown", (event) => isOurs(event) && event.stopPropagation());
  window.addEventListener("keydown", flag, true);
  return () => window.removeEventListener("keydown", flag, true);
}
