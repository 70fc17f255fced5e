// Column widths. Rows are drawn a screenful at a time, so the browser cannot align them by itself.

import type { Row } from "./protocol";
import type { Line } from "./store";

export const INDENT = 14;
const GAP = 14;
const NAME_LIMIT = 420;

export interface Layout {
  /** How many shapes a row spells out on each side. */
  shapes: number;
  inputs: boolean;
  types: boolean;
  /** Whether bars have room beside their numbers, or go under them. */
  bars: boolean;
  template: string;
  width: number;
}

/** Richest first. No plan cuts a shape: if the last does not fit either, the table scrolls sideways. */
const PLANS = [
  { shapes: 2, inputs: true, typeLimit: 260, bars: true },
  { shapes: 1, inputs: true, typeLimit: 260, bars: true },
  { shapes: 1, inputs: true, typeLimit: 260, bars: false },
  { shapes: 1, inputs: true, typeLimit: 90, bars: false },
  { shapes: 1, inputs: true, typeLimit: 0, bars: false },
  { shapes: 1, inputs: false, typeLimit: 0, bars: false },
];

export class Ruler {
  private readonly context = document.createElement("canvas").getContext("2d")!;
  private readonly known = new Map<string, number>();

  width(text: string, font: string): number {
    const key = `${font}|${text}`;
    let width = this.known.get(key);
    if (width === undefined) {
      this.context.font = font;
      width = Math.ceil(this.context.measureText(text).width);
      this.known.set(key, width);
    }
    return width;
  }
}

export function layOut(lines: Line[], heat: string | null, room: number, ruler: Ruler, style: CSSStyleDeclaration): Layout {
  const sans = style.fontFamily;
  const mono = `11.5px ${style.getPropertyValue("--yax-mono")}`;
  const widest = (least: number, measure: (line: Line) => number) =>
    lines.reduce((most, line) => Math.max(most, measure(line)), least);
  const name = widest(90, ({ row, level }) => {
    const badges = row.badges.reduce((sum, [, text]) => sum + ruler.width(text, `600 10.5px ${sans}`) + 16, 0);
    return 28 + level * INDENT + ruler.width(row.name, `600 12.5px ${sans}`) + badges + (row.hits ? 32 : 0);
  });
  const type = widest(40, ({ row }) => 14 + ruler.width(row.type, `12.5px ${sans}`));
  const layouts = PLANS.map((plan) => {
    const side = (shapes: Row["ins"]) => ruler.width(spell(shapes, plan.shapes), mono);
    const amount = plan.bars ? 88 : 46;
    const stretch = plan.bars ? 1 : 0.1;
    // Each column's least width, and its part of what is left over.
    const rest: [number, number][] = [
      [widest(50, ({ row }) => side(row.outs)) + 20, 0.3],
      [amount, stretch],
      [amount, stretch],
    ];
    if (plan.inputs) rest.unshift([widest(40, ({ row }) => side(row.ins)), 0.1]);
    if (plan.typeLimit) rest.unshift([Math.min(type, plan.typeLimit), type > plan.typeLimit ? 20 : 0.5]);
    if (heat !== null) rest.push([Math.max(72, ruler.width(heat, `600 11.5px ${sans}`) + 24), stretch / 2]);
    // When nothing else is left to drop, the names give way. A name has a tooltip, and a cut number misleads.
    const others = rest.reduce((sum, [least]) => sum + least + GAP, GAP);
    const most = plan === PLANS.at(-1) ? room - others : room * 0.6;
    const columns: typeof rest = [[Math.min(name, NAME_LIMIT, Math.max(most, 150)) - 8, 1], ...rest];
    const width = columns.reduce((sum, [least]) => sum + least + GAP, 0);
    const spare = Math.max(0, room - width) / columns.reduce((sum, [, part]) => sum + part, 0);
    const template = columns.map(([least, part]) => `${least + GAP + Math.floor(part * spare)}px`).join(" ");
    return { ...plan, types: plan.typeLimit > 0, template, width };
  });
  return layouts.find((layout) => layout.width <= room) ?? layouts.at(-1)!;
}

function spell([shapes, count]: Row["ins"], limit: number): string {
  const shown = shapes.slice(0, limit).map(([dtype, dims]) => `${dtype}[${dims}]`);
  return [...shown, ...(count > shown.length ? [`+${count - shown.length}`] : [])].join(" ");
}
