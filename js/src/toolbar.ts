// The query box and the switches above the table, and the lines that answer them.

import { button, el, fill, icon, sentence, setAll } from "./dom";
import type { Store } from "./store";

const TYPING_PAUSE_MS = 150;
const HEALTH = {
  ready: "",
  busy: "Waiting for the kernel, which is busy. What is loaded still unfolds. If the kernel is idle, run the cell again.",
  gone: "The kernel is gone. Run the cell again to search and to load more.",
};

export function toolbar(store: Store): { element: HTMLElement; input: HTMLInputElement } {
  const input = queryBox(store);
  const count = el("span", "count", [], { role: "status" });
  const steps = [
    button("Previous match (Shift+Enter)", [icon("up")], () => store.step(-1)),
    button("Next match (Enter)", [icon("down")], () => store.step(1)),
  ];
  const only = button("Hide all but the matches and what holds them", ["Matches only"], () =>
    store.look({ only: !store.view.only }, { match: store.match, spread: true }),
  );
  const primitives = button("Show primitives, control flow and helper methods", ["Primitives"], () =>
    store.togglePrimitives(),
  );
  const tree = button("The tree of calls", ["Tree"], () => store.showTab("tree"));
  const graph = button("The dataflow inside the selected row", ["Graph"], () => store.showTab("graph"));
  const whole = button("Full screen", [icon("expand")], () =>
    document.fullscreenElement ? document.exitFullscreen() : whole.closest(".yax-widget")?.requestFullscreen(),
  );
  whole.hidden = !document.fullscreenEnabled;
  const answer = el("div", "answer", [], { "aria-live": "polite" });
  const element = el("div", "top", [
    el("div", "toolbar", [
      el("div", "search", [icon("search"), input, count, ...steps]),
      el("div", "switches", [only, primitives, el("div", "tabs", [tree, graph]), whole]),
    ]),
    answer,
  ]);

  let query: string | undefined;
  store.watch(() => {
    // Only a new query is written to the box, so a redraw cannot undo what is being typed.
    if (query !== store.view.query) input.value = query = store.view.query;
    // While an answer is on its way the last one stays, lest it flicker. Not if the kernel is slow or gone.
    const unanswered = store.answered !== store.view.query && store.kernel.health !== "ready";
    const found = unanswered ? { count: null, note: HEALTH[store.kernel.health], error: "" } : store.page.found;
    const error = store.failure || found.error;
    const position = found.count ? `${(store.match + 1).toLocaleString("en")} of ${found.count.toLocaleString("en")}` : "No match";
    count.textContent = found.count === null ? "" : position;
    for (const step of steps) step.hidden = !found.count;
    only.disabled = !found.count && !store.view.only;
    setAll(input, { "aria-invalid": Boolean(found.error) });
    setAll(only, { "aria-pressed": store.view.only });
    setAll(primitives, { "aria-pressed": store.view.primitives });
    setAll(tree, { "aria-pressed": store.tab === "tree" });
    setAll(graph, { "aria-pressed": store.tab === "graph" });
    fill(answer, sentence(error || found.note));
    answer.classList.toggle("yax-error", Boolean(error));
  });
  return { element, input };
}

export function footer(store: Store): HTMLElement {
  const summary = el("span", "summary");
  const health = el("span", "health", [], { role: "status" });
  store.watch(() => {
    fill(summary, [[store.opening.summary, store.page.heatNote].filter(Boolean).join(" · ")]);
    health.textContent = HEALTH[store.kernel.health];
    health.dataset.health = store.kernel.health;
  });
  return el("div", "footer", [summary, health]);
}

function queryBox(store: Store): HTMLInputElement {
  const input = el("input", "query", [], {
    type: "text",
    placeholder: "A name, *_proj, a shape, or XPath: //Dense[@features > 64]",
    "aria-label": "Query",
    spellcheck: "false",
    autocomplete: "off",
    autocapitalize: "off",
  });
  let timer: number | undefined;
  input.addEventListener("input", () => {
    window.clearTimeout(timer);
    timer = window.setTimeout(() => store.search(input.value), TYPING_PAUSE_MS);
  });
  input.addEventListener("keydown", (event) => {
    if (event.isComposing || !["Enter", "Escape"].includes(event.key)) return;
    event.preventDefault();
    if (event.key === "Escape") input.value = "";
    if (input.value !== store.view.query) store.search(input.value);
    else if (event.key === "Enter") store.step(event.shiftKey ? -1 : 1);
  });
  return input;
}
