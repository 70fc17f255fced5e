// An array as tiles of coloured cells, with a colour scale and the true index of the cell under the pointer.

import { el } from "./dom";
import type { Role, Tensor, Wish } from "./protocol";

type Axis = Tensor["axes"][number];
// Translucent, so that zero is the page's own colour in any theme. They are the palette's red, blue and amber.
const NEGATIVE = [240, 80, 60];
const POSITIVE = [59, 130, 246];
const NOT_FINITE = [245, 169, 11, 255];
const MOST_LABELS = 32;
const ZOOMED = 64; // cells along an axis after a click

const cellsOf = (axis?: Axis) => (axis ? Math.ceil((axis.stop - axis.start) / axis.step) : 1);
const brief = (value: number) => (Number.isInteger(value) ? String(value) : String(Number(value.toPrecision(4))));

export function picture(tensor: Tensor, change: (changes: Map<number, Wish>) => void): HTMLElement {
  const { axes, scale } = tensor;
  const withRole = (role: Role) => axes.find((axis) => axis.role === role);
  const [tiles, down, across, colour] = (["tiles", "down", "across", "colour"] as const).map(withRole);
  const [count, rows, columns, channels] = [cellsOf(tiles), cellsOf(down), cellsOf(across), cellsOf(colour)];
  const values = new Float64Array(Uint8Array.from(atob(tensor.values), (char) => char.charCodeAt(0)).buffer);
  const isPooled = axes.some((axis) => axis.step > 1);
  const hint = count > 1 ? "Click a tile to enlarge it." : isPooled ? "Each cell shows its block's largest value in size. Click to zoom." : "";
  const readout = el("div", "readout", [hint], { role: "status" });

  function tile(number: number): HTMLElement {
    const own = values.subarray(number * rows * columns * channels, (number + 1) * rows * columns * channels);
    const canvas = el("canvas", "tile-cells", [], { width: columns, height: rows });
    const image = new ImageData(columns, rows);
    for (let at = 0; at < rows * columns; at++) image.data.set(rgba(own.subarray(at * channels, (at + 1) * channels), scale), 4 * at);
    canvas.getContext("2d")!.putImageData(image, 0, 0);

    const under = (event: MouseEvent) => {
      const box = canvas.getBoundingClientRect();
      const within = (share: number, length: number) => Math.max(0, Math.min(length - 1, Math.floor(share * length)));
      const [row, column] = [within((event.clientY - box.top) / box.height, rows), within((event.clientX - box.left) / box.width, columns)];
      const cell = (axis: Axis) => ({ tiles: number, down: row, across: column, colour: 0, one: 0 })[axis.role];
      return { at: (row * columns + column) * channels, firsts: axes.map((axis) => axis.start + cell(axis) * axis.step) };
    };
    canvas.addEventListener("mousemove", (event) => {
      const { at, firsts } = under(event);
      const index = axes.map(({ role, step, stop }, axis) => {
        const first = firsts[axis]!;
        return role === "colour" ? ":" : step > 1 ? `${first}:${Math.min(stop, first + step)}` : String(first);
      });
      const words = axes.flatMap(({ labels, step }, axis) => (labels && step === 1 ? [labels[firsts[axis]!]] : []));
      const shown = [...own.subarray(at, at + channels)].map(brief).join(", ");
      readout.textContent = `[${index.join(", ")}] ${isPooled ? "reaches" : "="} ${shown}  ${words.join(" → ")}`.trim();
    });
    canvas.addEventListener("mouseleave", () => (readout.textContent = hint));
    canvas.addEventListener("click", (event) => {
      const { firsts } = under(event);
      const changes = new Map<number, Wish>();
      axes.forEach(({ role, size, step }, axis) => {
        const [first, length] = [firsts[axis]!, Math.max(ZOOMED, 4 * step)];
        const start = Math.max(0, Math.min(size - length, first - length / 2));
        if (count > 1 && role === "tiles") changes.set(axis, ["one", first, first + 1]);
        if (count === 1 && step > 1) changes.set(axis, [role, start, start + length]);
      });
      if (changes.size) change(changes);
    });
    if (count === 1) return el("div", "tile-alone", [ticks(down, "down"), canvas, el("span", ""), ticks(across, "across")]);
    const name = tiles!.name.startsWith("axis") ? "" : `${tiles!.name} `;
    return el("div", "tile", [canvas, `${name}${tiles!.start + number}`]);
  }

  const grid = el("div", `tiles${hint ? " zoomable" : ""}`, Array.from({ length: count }, (_, number) => tile(number)));
  const length = (axis?: Axis) => (axis ? axis.stop - axis.start : 1);
  // True proportions, but no tile so flat or so tall that it cannot be read.
  const ratio = Math.max(0.5, Math.min(length(across) / length(down), rows > 3 ? 4 : 12 / rows));
  const perRow = Math.max(1, Math.ceil(Math.sqrt((1.6 * count) / ratio)));
  grid.style.setProperty("--yax-ratio", String(ratio));
  grid.style.setProperty("--yax-across", String(Math.min(count, perRow)));
  grid.style.setProperty("--yax-widest", `${Math.min(Math.max(32 * columns, 64), 300 * ratio)}px`);
  const directions = count > 1 ? [down && `${down.name} ↓`, across && `${across.name} →`].filter(Boolean).join("  ") : "";
  return el("div", "picture", [grid, el("div", "picture-foot", [!colour && legend(scale), el("span", "note", [directions])]), readout]);
}

function rgba(channels: Float64Array, [low, high]: Tensor["scale"]): number[] {
  if (!channels.every(Number.isFinite)) return NOT_FINITE;
  if (channels.length > 1) return [0, 1, 2].map((at) => (255 * ((channels[at] ?? low) - low)) / (high - low)).concat(255);
  return [...(channels[0]! < 0 ? NEGATIVE : POSITIVE), (255 * Math.abs(channels[0]!)) / high];
}

/** A label for each index if there are some and they fit, or else the axis's name between its first and last index. */
function ticks(axis: Axis | undefined, side: "down" | "across"): HTMLElement {
  if (!axis) return el("span", "");
  const { name, start, stop, labels } = axis;
  const isLabelled = labels !== null && stop - start <= MOST_LABELS;
  const texts = isLabelled ? labels.slice(start, stop) : [String(start), name, String(stop - 1)];
  return el("div", `ticks ticks-${side}${isLabelled ? " labelled" : ""}`, texts.map((text) => el("span", "", [text])));
}

function legend([low, high]: Tensor["scale"]): HTMLElement {
  const bar = el("span", "legend-bar");
  bar.style.background = `linear-gradient(to right, ${low < 0 ? `rgb(${NEGATIVE}), ` : ""}transparent, rgb(${POSITIVE}))`;
  const end = (value: number) => String(Number(value.toPrecision(3)));
  return el("span", "legend", [end(low), bar, end(high)], { role: "img", "aria-label": "Colour scale" });
}
