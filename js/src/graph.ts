// The dataflow inside the selected row. The kernel lays it out with Graphviz.

import { button, el, fill, icon, sentence } from "./dom";
import { PanZoom } from "./panzoom";
import { type Calls, type Key, type Picture, ROOT } from "./protocol";
import type { Store } from "./store";

const DEPTHS = [1, 2, 3, 4, 5, 6];

export function graphView(store: Store): { element: HTMLElement; canvas: HTMLElement } {
  const view = new PanZoom();
  let picture: Picture | null = null;
  let asked = "";
  let key: Key = ROOT;
  let glue: Key | null = null; // set by a click on a box of several small operations

  const title = el("span", "graph-title");
  const problem = el("div", "answer error", [], { role: "alert" });
  const options = [new Option("Depth: auto", ""), ...DEPTHS.map((n) => new Option(`Depth: ${n}`, String(n)))];
  const depth = el("select", "chooser", options, { "aria-label": "Depth" });
  const crumbs = el("nav", "crumbs", [], { "aria-label": "Where you are" });
  const up = button("Draw what holds this", [icon("up")], () => picture && store.jump(picture.above.slice(-1).map(({ key }) => key)));
  const save = button("Download as SVG", [icon("download"), "SVG"], () => picture && download(picture));
  const element = el("div", "graph", [
    el("div", "graph-bar", [
      up,
      crumbs,
      title,
      depth,
      button("Zoom out (-)", [icon("minus")], () => view.zoom(0.8)),
      button("Zoom in (+)", [icon("plus")], () => view.zoom(1.25)),
      button("Fit (0)", [icon("fit")], () => view.fit()),
      save,
    ]),
    problem,
    view.element,
  ]);

  async function draw(request: Calls["graph"][0]): Promise<void> {
    const mine = (asked = JSON.stringify(request));
    element.setAttribute("aria-busy", "true");
    const answer = await store.kernel.call("graph", request).catch((error: Error) => error);
    if (mine !== asked) return;
    element.setAttribute("aria-busy", "false");
    picture = answer instanceof Error ? null : answer;
    fill(problem, sentence(answer instanceof Error ? answer.message : ""));
    title.textContent = picture?.title ?? "";
    if (up.matches(":focus") || crumbs.matches(":focus-within")) view.element.focus({ preventScroll: true });
    fill(crumbs, picture?.above.flatMap(({ key, label }) => [button(`Draw ${label}`, [label], () => store.jump([key])), icon("right")]) ?? []);
    up.disabled = !picture?.above.length;
    save.disabled = !picture;
    view.show(picture && parse(picture.svg));
  }

  function update(): void {
    element.hidden = store.tab !== "graph";
    // Closing the details selects nothing, which is no wish to see another graph.
    if (element.hidden) glue = null;
    key = store.picked.at(-1) ?? (element.hidden ? ROOT : key);
    const { query, column } = store.page.view;
    const request = { query, column, key, depth: Number(depth.value) || null, around: key === glue };
    if (!element.hidden && JSON.stringify(request) !== asked) void draw(request);
  }

  view.element.addEventListener("click", async (event) => {
    const xpath = (event.target as Element).closest("a")?.getAttribute("xlink:title");
    const isGlue = (event.target as Element).closest(".yax-glue") !== null;
    const clicked = xpath && (await store.kernel.call("locate", { xpath }));
    if (!clicked) return;
    glue = isGlue ? clicked : null;
    store.jump([clicked]);
  });
  depth.addEventListener("change", update);
  store.watch(update);
  return { element, canvas: view.element };
}

function parse(svg: string): Element {
  const root = new DOMParser().parseFromString(svg, "image/svg+xml").documentElement;
  for (const box of root.querySelectorAll("g[id^=glue_]")) box.classList.add("yax-glue");
  // Graphviz numbers its elements from 1 in every picture.
  for (const named of root.querySelectorAll("g[id]")) named.removeAttribute("id");
  // Without a tooltip of its own, an edge would show the names that Graphviz gave its ends.
  for (const title of root.querySelectorAll("title")) title.remove();
  return document.importNode(root, true);
}

function download({ svg, file }: Picture): void {
  const href = URL.createObjectURL(new Blob([svg], { type: "image/svg+xml" }));
  el("a", "", [], { href, download: `${file.replace(/[^\p{L}\p{N}]+/gu, "_")}.svg` }).click();
  window.setTimeout(() => URL.revokeObjectURL(href), 60_000);
}
