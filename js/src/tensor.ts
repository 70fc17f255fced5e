// A node's output or weights: buttons that ask the kernel for them, and the controls around the picture.

import { button, el, fill, sentence } from "./dom";
import { picture } from "./picture";
import type { Calls, Key, Role, Tensor, Wish } from "./protocol";
import type { Store } from "./store";

type Request = Omit<Calls["tensor"][0], "key" | "kind">;
const ROLES: Record<Role, string> = { across: "across", down: "down", tiles: "tiles", colour: "as RGB", one: "one index" };

export function tensorView(store: Store, key: Key, kinds: string[]): HTMLElement {
  const result = el("div", "tensor");
  const status = el("span", "note", [], { role: "status" });
  let asked = 0;

  async function draw(kind: string, request: Request): Promise<void> {
    const turn = ++asked;
    for (const each of buttons) each.setAttribute("aria-pressed", String(each.textContent === kind));
    status.textContent = "Computing…";
    result.setAttribute("aria-busy", "true");
    const answer = await store.kernel.call("tensor", { key, kind, ...request }).catch((error: Error) => error);
    if (turn !== asked) return;
    status.textContent = "";
    result.setAttribute("aria-busy", "false");
    // The focus would fall to the notebook, whose keys add and delete cells.
    const focused = result.querySelector(":focus");
    if (focused) buttons[kinds.indexOf(kind)]?.focus({ preventScroll: true });
    const go = (index: number, axes: Wish[] | null) => void draw(kind, { index, axes });
    fill(result, answer instanceof Error ? [el("div", "tensor-error", sentence(answer.message))] : parts(answer, go));
    const twins = [...result.querySelectorAll<HTMLElement>("[aria-label]")];
    twins.find((each) => each.ariaLabel === focused?.ariaLabel)?.focus({ preventScroll: true });
    // The panel scrolls, and the page stays where it is.
    const panel = view.closest(".yax-panel-content");
    const below = panel ? view.getBoundingClientRect().bottom - panel.getBoundingClientRect().bottom : 0;
    if (panel && below > 0) panel.scrollTop += Math.min(below, view.getBoundingClientRect().top - panel.getBoundingClientRect().top - 4);
  }

  const buttons = kinds.map((kind) => button(`Compute and draw: ${kind}`, [kind], () => draw(kind, { index: null, axes: null })));
  const view = el("div", "tensors", [el("div", "copies", [...buttons, status]), result]);
  const { swept } = store;
  store.swept = null;
  if (swept?.key === key) void draw(swept.kind, { index: null, axes: null, at: swept.at });
  return view;
}

function parts(tensor: Tensor, go: (index: number, axes: Wish[] | null) => void): (HTMLElement | false)[] {
  const [choices, rest] = tensor.choices;
  const options = choices.map((text) => new Option(text));
  if (rest) options.push(Object.assign(new Option(`and ${rest.toLocaleString("en")} more: select a module inside`), { disabled: true }));
  const choice = el("select", "tensor-choice", options, { "aria-label": "Array" });
  choice.selectedIndex = tensor.index;
  choice.addEventListener("change", () => go(choice.selectedIndex, null));
  const wishes = tensor.axes.map(({ role, start, stop }): Wish => [role, start, stop]);
  const change = (changes: Map<number, Wish>) => go(tensor.index, wishes.map((wish, at) => changes.get(at) ?? wish));
  const figures = tensor.figures.map(([value, name]) => el("span", "", [`${name} `, el("span", "figure", [value])]));
  const isPart = tensor.axes.some(({ size, start, stop }) => stop - start < size);
  return [
    el("div", "tensor-controls", [
      choices.length > 1 ? choice : el("span", "value", [choice.value]),
      isPart && button("Go back to the overview", ["Overview"], () => go(tensor.index, null)),
    ]),
    picture(tensor, change),
    el("div", "tensor-body", [
      el("div", "tensor-axes", tensor.axes.flatMap((axis, at) => (axis.size > 1 ? controls(tensor, at, change) : []))),
      el("div", "tensor-summary", [tensor.histogram && histogram(tensor.histogram), el("div", "figures", figures)]),
    ]),
    Boolean(tensor.note) && el("div", "note", sentence(tensor.note)),
  ];
}

/** One axis: what it is in the picture, and which of its indices show. */
function controls({ axes }: Tensor, at: number, change: (changes: Map<number, Wish>) => void): HTMLElement[] {
  const { name, size, role, start, stop } = axes[at]!;
  const offered = Object.entries(ROLES).filter(([each]) => each !== "colour" || size === 3);
  const chooser = el("select", "tensor-choice", offered.map(([value, text]) => new Option(text, value)), { "aria-label": `Role of ${name}` });
  chooser.value = role;
  chooser.addEventListener("change", () => {
    const wanted = chooser.value as Role;
    const changes = new Map<number, Wish>([[at, [wanted, wanted === "one" ? start : 0, size]]]);
    // The axis that had that role takes this one's.
    const other = wanted === "one" ? -1 : axes.findIndex((axis) => axis.role === wanted);
    if (other >= 0) changes.set(other, [role === "colour" ? "one" : role, 0, axes[other]!.size]);
    change(changes);
  });
  const number = (label: string, value: number, wish: (typed: number) => Wish) => {
    const input = el("input", "tensor-start", [], { type: "number", min: 0, max: size, value, "aria-label": `${label} of ${name}` });
    input.addEventListener("change", () => change(new Map([[at, wish(Math.round(input.valueAsNumber) || 0)]])));
    return input;
  };
  const range = [
    number("Start", start, (typed) => [role, typed, typed + stop - start]),
    role !== "one" && ":",
    role !== "one" && number("Stop", stop, (typed) => [role, start, typed]),
    ` of ${size.toLocaleString("en")}`,
  ];
  return [el("span", "key", [name]), chooser, el("span", "key", range)];
}

function histogram({ low, high, counts }: NonNullable<Tensor["histogram"]>): HTMLElement {
  const most = Math.log1p(Math.max(...counts));
  const bars = counts.map((count) => {
    const bar = el("span", "", [], { title: count.toLocaleString("en") });
    bar.style.height = `${(100 * Math.log1p(count)) / most}%`;
    return bar;
  });
  return el("div", "", [
    el("div", "histogram", bars, { role: "img", "aria-label": `Histogram from ${low} to ${high}` }),
    el("div", "histogram-axis", [el("span", "", [low]), el("span", "", ["log count"]), el("span", "", [high])]),
  ]);
}
