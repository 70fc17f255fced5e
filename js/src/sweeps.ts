// Has a click on a sweep's heat map, which is plain HTML in another output, draw that position in the widget.

import type { Store } from "./store";

export function followSweep(store: Store, root: HTMLElement): () => void {
  if (!store.opening.sweep) return () => {};
  const cellAt = (event: Event) => (event.target as Element).closest?.<HTMLElement>(`[data-sweep="${store.opening.sweep}"] td[title]`);
  const ended = new AbortController();
  const options = { signal: ended.signal };
  document.addEventListener("mouseover", (event) => cellAt(event)?.style.setProperty("cursor", "pointer"), options);
  document.addEventListener(
    "click",
    async (event) => {
      const cell = cellAt(event);
      if (!cell) return;
      const { xpath, iteration, leading } = JSON.parse(cell.parentElement!.dataset.place!);
      await store.showSwept({ xpath, iteration, position: [...leading, parseInt(cell.title)] });
      root.scrollIntoView({ block: "nearest" });
    },
    options,
  );
  return () => ended.abort();
}
