// A node's output or weights: buttons that ask the kernel for them, and the picture that comes back.

import { button, el, fill } from "./dom";
import type { Key, Tensor } from "./protocol";
import type { Store } from "./store";

const MAX_HEIGHT = 560;

export function tensorView(store: Store, key: Key, kinds: string[]): HTMLElement {
  const result = el("div", "tensor");
  const status = el("span", "note", [], { role: "status" });
  let asked = 0;

  async function draw(kind: string, index: number | null, starts: number[] | null): Promise<void> {
    const turn = ++asked;
    for (const each of buttons) each.setAttribute("aria-pressed", String(each.textContent === kind));
    status.textContent = "Computing…";
    result.setAttribute("aria-busy", "true");
    const answer = await store.kernel.call("tensor", { key, kind, index, starts }).catch((error: Error) => error);
    if (turn !== asked) return;
    status.textContent = "";
    result.setAttribute("aria-busy", "false");
    // The focus would fall to the notebook, whose keys add and delete cells.
    const focused = result.querySelector(":focus");
    if (focused) buttons[kinds.indexOf(kind)]?.focus({ preventScroll: true });
    fill(result, answer instanceof Error ? [el("div", "tensor-error", [answer.message])] : parts(answer, (...to) => draw(kind, ...to)));
    const twins = [...result.querySelectorAll<HTMLElement>("[aria-label]")];
    twins.find((each) => each.ariaLabel === focused?.ariaLabel)?.focus({ preventScroll: true });
  }

  const buttons = kinds.map((kind) => button(`Compute and draw: ${kind}`, [kind], () => draw(kind, null, null)));
  return el("div", "tensors", [el("div", "copies", [...buttons, status]), result]);
}

function parts(tensor: Tensor, go: (index: number, starts: number[] | null) => void): (HTMLElement | false)[] {
  const choice = el("select", "tensor-choice", tensor.choices.map((text) => el("option", "", [text])), { "aria-label": "Array" });
  choice.selectedIndex = tensor.index;
  choice.addEventListener("change", () => go(choice.selectedIndex, null));
  const pagers = tensor.axes.map(({ name, size, start, length }, axis) => {
    if (length === size) return false;
    const input = el("input", "tensor-start", [], { type: "number", min: 0, max: size - length, value: start, "aria-label": `Start of ${name}` });
    input.addEventListener("change", () =>
      go(tensor.index, tensor.axes.map((each, at) => (at === axis ? Math.round(input.valueAsNumber) || 0 : each.start))),
    );
    return el("label", "key", [name, input, `${length > 1 ? `to ${start + length - 1} ` : ""}of ${size.toLocaleString("en")}`]);
  });
  const figures = tensor.figures.map(([value, name]) => el("span", "", [`${name} `, el("span", "figure", [value])]));
  return [
    el("div", "tensor-controls", [tensor.choices.length > 1 ? choice : el("span", "value", [choice.value]), ...pagers]),
    el("div", "tensor-body", [
      picture(tensor.page),
      el("div", "tensor-summary", [tensor.histogram && histogram(tensor.histogram), el("div", "figures", figures)]),
    ]),
    Boolean(tensor.note) && el("div", "note", [tensor.note]),
  ];
}

/** Treescope's page runs scripts, and gets no access to the notebook's. */
function picture(page: string): HTMLElement {
  const frame = el("iframe", "tensor-picture", [], { sandbox: "allow-scripts", srcdoc: page, title: "The array", tabindex: -1 });
  const fit = ({ source, data }: MessageEvent) => {
    if (!frame.isConnected) window.removeEventListener("message", fit);
    else if (source === frame.contentWindow) frame.style.height = `${Math.min(MAX_HEIGHT, Number(data.height) + 16)}px`;
  };
  window.addEventListener("message", fit);
  return frame;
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
