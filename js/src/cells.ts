// What is inside a row.

import { INDENT, type Layout } from "./columns";
import { el, icon } from "./dom";
import type { Amount, Row, Shape } from "./protocol";
import type { Line } from "./store";

export function shape([dtype, dims]: Shape): HTMLElement {
  const family = /^(f|bf)/.test(dtype) ? (/(32|64)$/.test(dtype) ? "float" : "half") : "whole";
  return el("span", "shape", [el("span", family, [dtype]), `[${dims}]`]);
}

export function swatch(hue: number | null): HTMLElement | null {
  if (hue === null) return null;
  const element = el("span", "swatch");
  element.style.setProperty("--yax-hue", String(hue));
  return element;
}

export function cells({ row, level }: Line, layout: Layout, heat: boolean): HTMLElement[] {
  const guides = el("span", "guides");
  guides.style.width = `${level * INDENT}px`;
  const name = cell("name", [
    guides,
    el("span", "twisty", [row.opens && icon(row.kind === "more" ? "more" : "right")]),
    el("span", "label", [row.name], { title: row.type ? `${row.name}: ${row.type}` : row.name }),
    ...row.badges.map(([kind, text]) => el("span", `badge badge-${kind}`, [text])),
    row.hits > 0 && el("span", "hits", [row.hits > 999 ? "999+" : String(row.hits)], { title: "Matches inside" }),
  ]);
  return [
    name,
    ...(layout.types ? [cell("type", [swatch(row.hue), el("span", "label", [row.type], { title: row.type })])] : []),
    ...(layout.inputs ? [shapes("in", row.ins, layout.shapes)] : []),
    shapes(row.outs[1] ? "out to" : "out", row.outs, layout.shapes),
    amount("params", row.params, layout.bars),
    amount("flops", row.flops, layout.bars),
    ...(heat ? [heatCell(row.heat)] : []),
  ];
}

function cell(classes: string, children: Parameters<typeof el>[2]): HTMLElement {
  return el("div", `cell ${classes}`, children, { role: "gridcell" });
}

function shapes(classes: string, [all, count]: Row["ins"], limit: number): HTMLElement {
  const shown = all.slice(0, limit);
  const rest = count - shown.length;
  const title = `${rest} more. Click the row to see all.`;
  return cell(classes, [
    ...shown.flatMap((one) => [shape(one), " "]),
    rest > 0 && el("span", "rest", [`+${rest}`], { title }),
  ]);
}

function amount(classes: string, [text, share]: Amount, beside: boolean): HTMLElement {
  const bar = share > 0 && el("span", "bar");
  const element = cell(`amount ${classes} ${beside ? "beside" : "under"}`, [el("span", "number", [text]), bar]);
  element.style.setProperty("--yax-share", String(share));
  if (share) element.title = `${(100 * share).toPrecision(3)}% of the whole`;
  return element;
}

function heatCell(heat: Row["heat"]): HTMLElement {
  if (!heat) return cell("heat", []);
  const [text, share, own] = heat;
  const element = cell("heat", [el("span", own ? "glow" : "glow inherited", [text])]);
  element.style.setProperty("--yax-share", String(share));
  if (!own) element.title = "The largest value inside";
  return element;
}
