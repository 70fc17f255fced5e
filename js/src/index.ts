import type { RenderProps } from "@anywidget/types";
import { detailsPanel } from "./details";
import { el } from "./dom";
import { graphView } from "./graph";
import { keepKeys } from "./keys";
import type { Traits } from "./protocol";
import { Store } from "./store";
import { followSweep } from "./sweeps";
import { Table } from "./table";
import { followTheme } from "./theme";
import { footer, toolbar } from "./toolbar";

function render({ model, el: host }: RenderProps<Traits>): () => void {
  const store = new Store(model);
  const top = toolbar(store);
  const focusMain = () => (store.tab === "tree" ? table.element : graph.canvas).focus({ preventScroll: true });
  // They draw in this order, and the table needs to know how much room the others leave it.
  const panel = detailsPanel(store, focusMain);
  const graph = graphView(store);
  const table = new Table(store);
  const main = el("div", "main", [table.element, graph.element, panel]);
  const root = el("div", "widget", [top.element, main, footer(store)], { tabindex: -1 });
  followTheme(root);

  root.addEventListener("keydown", (event) => {
    if (event.key === "Escape" && event.target !== top.input) store.pick([]);
    const jumps = event.key === (event.target === top.input ? "ArrowDown" : "/");
    if (!jumps) return;
    event.preventDefault();
    if (event.target === top.input) focusMain();
    else top.input.select();
  });
  const releaseKeys = keepKeys(root, top.input);
  const releaseSweep = followSweep(store, root);

  // Only once it is really drawn. Until then, and if it never is, the static tree stays.
  const drawn = new ResizeObserver(() => {
    for (const standIn of document.getElementsByClassName(`yax-for-${model.get("_token")}`)) standIn.setAttribute("hidden", "");
  });
  drawn.observe(root);

  host.append(root);
  return () => {
    drawn.disconnect();
    releaseKeys();
    releaseSweep();
    table.dispose();
    store.kernel.dispose();
    root.remove();
  };
}

export default { render };
