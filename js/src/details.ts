// The panel about the selected node.

import { shape, swatch } from "./cells";
import { button, el, fill, icon, sentence } from "./dom";
import type { Details, Link, Some } from "./protocol";
import type { Store } from "./store";
import { tensorView } from "./tensor";

export function detailsPanel(store: Store, onLeave: () => void): HTMLElement {
  const content = el("div", "panel-content");
  const panel = el("div", "panel", [content], { role: "region", "aria-label": "Details" });
  let shown: Details | null = null;
  store.watch(() => {
    const { details } = store;
    panel.hidden = !details;
    panel.setAttribute("aria-busy", String(details?.key !== store.picked.at(-1)));
    if (details === shown) return;
    shown = details;
    // The focus would fall to the notebook, whose keys add and delete cells.
    if (panel.matches(":focus-within")) onLeave();
    fill(content, details ? sections(store, details) : []);
    content.scrollTop = 0;
    const marked = content.querySelector<HTMLElement>(".yax-marked");
    marked?.parentElement?.scrollTo({ top: marked.offsetTop - 100 });
  });
  return panel;
}

function sections(store: Store, details: Details): (HTMLElement | null)[] {
  const link = ({ key, label }: Link) => button("Go to this node", [label], () => store.jump([key]));
  const flow = [
    pair("Inputs", some(details.inputs, shape)),
    pair("Outputs", some(details.outputs, shape)),
    pair("Producers", some(details.producers, link)),
    pair("Consumers", some(details.consumers, link)),
  ];
  const weights = some(details.weights, (weight) =>
    pair(weight.name, [shape(weight.shape), ...weight.notes.map((note) => el("span", "badge", [note]))]),
  );
  const pairs = (entries: [string, string][]) => entries.map(([name, value]) => pair(name, [el("span", "value", [value])]));
  return [
    heading(store, details),
    section("Values", details.drawable.length ? [tensorView(store, details.key, details.drawable)] : []),
    section("Measured", details.measured ? [measured(details.measured), el("div", "note", [details.measured.note])] : []),
    section("Dataflow", flow),
    section("Weights", weights),
    section("Fields", pairs(details.fields)),
    section("Source", details.source ? source(details.source) : []),
    section("Attributes", pairs(details.attrs)),
  ];
}

function heading(store: Store, details: Details): HTMLElement {
  const remark = el("div", "note remark", [], { role: "status" });
  // Asked for at the click, since what the notebook calls this model may have changed.
  const starter = async () => {
    const { text, note } = await store.kernel.call("starter", { keys: store.picked });
    fill(remark, sentence(note));
    return text;
  };
  return el("div", "panel-head", [
    el("div", "title", [
      swatch(details.hue),
      el("span", "title-name", [details.name]),
      el("span", "title-type", [details.type]),
      button("Close (Escape)", [icon("close")], () => store.pick([])),
    ]),
    Boolean(details.note) && el("div", "note", [details.note]),
    el("div", "xpath", [details.xpath]),
    el("div", "copies", [
      copier("XPath", `Copy: ${details.xpath}`, () => details.xpath, remark),
      copier("All like it", `Copy: ${details.like}`, () => details.like, remark),
      copier("%%yax cell", "Copy a cell that edits the selection", starter, remark),
    ]),
    remark,
    el("div", "figures", details.figures.map(([value, unit]) => el("span", "", [el("span", "figure", [value]), ` ${unit}`]))),
  ]);
}

/** What cannot be put on the clipboard is written to `remark`. */
function copier(label: string, title: string, get: () => string | Promise<string>, remark: HTMLElement): HTMLElement {
  const caption = el("span", "", [label]);
  const element = button(title, [icon("copy"), caption], async () => {
    remark.textContent = "";
    let text: string;
    try {
      text = await get();
    } catch (error) {
      fill(remark, sentence((error as Error).message));
      return;
    }
    // navigator.clipboard is missing on a plain-HTTP server, and refused in Colab's frames.
    const area = el("textarea", "offstage", [text]);
    element.after(area);
    area.select();
    const copied = area.isConnected && document.execCommand("copy");
    caption.textContent = copied ? "Copied" : "Not allowed";
    if (!copied) remark.append(el("div", "xpath", [text]));
    area.remove();
    element.focus();
    window.setTimeout(() => (caption.textContent = label), 1200);
  });
  return element;
}

function section(title: string, children: (HTMLElement | null)[]): HTMLElement | null {
  if (!children.some(Boolean)) return null;
  return el("div", "section", [el("div", "section-title", [title]), ...children], { role: "group", "aria-label": title });
}

function pair(name: string, values: HTMLElement[]): HTMLElement | null {
  return values.length ? el("div", "pair", [el("span", "key", [name]), el("span", "values", values)]) : null;
}

function some<T>([items, rest]: Some<T>, draw: (item: T) => HTMLElement | null): HTMLElement[] {
  return [...items.flatMap((item) => draw(item) ?? []), ...(rest ? [el("span", "rest", [`and ${rest.toLocaleString("en")} more`])] : [])];
}

function measured({ columns, rows }: NonNullable<Details["measured"]>): HTMLElement {
  const line = (classes: string, texts: string[]) => el("div", "line", texts.map((text) => el("span", classes, [text])));
  return el("div", "measured", [line("key", columns), ...some(rows, (row) => line("value", row))]);
}

function source({ place, lines, marked }: NonNullable<Details["source"]>): HTMLElement[] {
  const token = ([kind, text]: [string, string]) => (kind ? el("span", `token token-${kind}`, [text]) : text);
  const code = lines.map((line, index) => el("div", index === marked ? "marked" : "", [...line.map(token), "\n"]));
  return [el("div", "note", [place]), el("div", "code", code, { tabindex: 0 })];
}
