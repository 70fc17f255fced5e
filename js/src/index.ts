import type { RenderProps } from "@anywidget/types";
import { detailsPanel } from "./details";
import { el } from "./dom";
import { graphView } from "./graph";
import type { Traits } from "./protocol";
import { Store } from "./store";
import { Table } from "./table";
import { followTheme } from "./theme";
import { footer, toolbar } from "./toolbar";

function render({ model, el: host }: RenderProps<Traits>): () => void {
  const store = new Store(model);
  const top = toolbar(store);
  const table = new Table(store);
  const graph = graphView(store);
  const focusMain = () => (store.tab === "tree" ? table.element : graph.canvas).focus({ preventScroll: true });
  const main = el("div", "main", [table.element, graph.element, detailsPanel(store, focusMain)]);
  const root = el("div", "widget", [top.element, main, footer(store)]);
  followTheme(root);

  root.addEventListener("keydown", (event) => {
    const typing = event.target === top.input;
    if (event.key === "/" && !typing) top.input.select();
    else if (event.key === "ArrowDown" && typing) focusMain();
    else if (event.key === "Escape" && !typing) store.pick([]);
    if ((event.key === "/" && !typing) || (event.key === "ArrowDown" && typing)) event.preventDefault();
    if (!isForNotebook(event)) event.stopPropagation();
  });

  host.append(root);
  return () => {
    table.dispose();
    store.kernel.dispose();
    root.remove();
  };
}

/** Saving and running still work. Any other key would be a command there: `b` adds a cell, `x` cuts one. */
function isForNotebook(event: KeyboardEvent): boolean {
  const saves = (event.ctrlKey || event.metaKey) && event.key === "s";
  return !event.defaultPrevented && (saves || (event.shiftKey && event.key === "Enter"));
}

export default { render };
