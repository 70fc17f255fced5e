// The tree table. Only the rows in sight, and a few around them, are in the page.

import { cells } from "./cells";
import { type Layout, layOut, Ruler } from "./columns";
import { el, fill, setAll } from "./dom";
import { activate, press } from "./keys";
import type { Row } from "./protocol";
import type { Line, Store } from "./store";

const ROW_HEIGHT = 24; // as in table.css
const HEAD_HEIGHT = 28;
const OVERSCAN = 12;
const SLIDE = 80;

export class Table {
  private readonly head = el("div", "head", [], { role: "row", "aria-rowindex": 1 });
  private readonly body = el("div", "body", [], { role: "rowgroup" });
  readonly element = el("div", "table", [this.head, this.body], {
    role: "treegrid",
    tabindex: 0,
    "aria-label": "Model tree",
    "aria-multiselectable": "true",
  });
  private readonly id = `yax-${Math.random().toString(36).slice(2)}`;
  private readonly ruler = new Ruler();
  private readonly resizes = new ResizeObserver(() => requestAnimationFrame(() => this.draw()));
  private readonly drawn = new Map<Row, HTMLElement>();
  private anchor = { key: "", index: 0 };
  private clicked: Line | null = null;
  private laidOut: { lines: Line[]; room: number; look: string; layout: Layout } | null = null;

  constructor(private readonly store: Store) {
    this.element.addEventListener("scroll", () => this.draw());
    this.element.addEventListener("keydown", (event) => {
      const pageSize = Math.floor((this.element.clientHeight - HEAD_HEIGHT) / ROW_HEIGHT) - 1;
      if (event.target === this.element && (this.slide(event) || press(store, event, pageSize))) event.preventDefault();
    });
    this.body.addEventListener("click", (event) => this.click(event));
    this.resizes.observe(this.element);
    store.watch(() => this.draw());
  }

  dispose(): void {
    this.resizes.disconnect();
  }

  private slide(event: KeyboardEvent): boolean {
    const direction = event.shiftKey && { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    if (direction) this.element.scrollLeft += direction * SLIDE;
    return Boolean(direction);
  }

  private click(event: MouseEvent): void {
    const target = event.target as Element;
    const key = target.closest<HTMLElement>(".yax-row")?.dataset.key;
    const line = this.store.lines.find(({ row }) => row.key === key);
    if (!line) return;
    this.element.focus({ preventScroll: true });
    // The first click of two may have opened the details, and so moved another row under the pointer.
    const twice = event.detail === 2 && !target.closest(".yax-twisty") && this.clicked;
    if (twice) return this.store.setOpen(twice.row, !twice.open);
    this.clicked = line;
    this.store.moveTo(line);
    if (line.row.opens && target.closest(".yax-twisty")) this.store.setOpen(line.row, !line.open);
    else activate(this.store, line, event.ctrlKey || event.metaKey);
  }

  private draw(): void {
    const { element, store } = this;
    element.hidden = store.tab !== "tree";
    this.body.style.height = `${store.lines.length * ROW_HEIGHT}px`;
    if (!element.clientWidth) return;
    const layout = this.layOut();
    const cursor = store.lines.findIndex((line) => line.row.key === store.cursor);
    this.holdSteady(cursor);
    const { seeking } = store;
    if (seeking) this.seek(cursor);
    const first = Math.max(0, Math.floor(element.scrollTop / ROW_HEIGHT) - OVERSCAN);
    const lines = store.lines.slice(first, first + Math.ceil(element.clientHeight / ROW_HEIGHT) + 2 * OVERSCAN);
    // Rows that stay keep their elements, or a redraw between press and release would lose the click.
    const wanted = new Set(lines.map((line) => line.row));
    for (const [row, old] of this.drawn) {
      if (wanted.has(row)) continue;
      old.remove();
      this.drawn.delete(row);
    }
    lines.forEach((line, offset) => {
      const row = this.drawRow(line, first + offset, layout);
      if (this.body.children[offset] !== row) this.body.insertBefore(row, this.body.children[offset] ?? null);
    });
    setAll(element, { "aria-rowcount": store.lines.length + 1, "aria-activedescendant": `${this.id}-${store.cursor}` });
    // The table may be taller than the window, or half out of it. The page moves only for one who is using it.
    if (seeking && element.closest(".yax-widget:focus-within")) {
      this.body.querySelector(".yax-cursor > .yax-name")?.scrollIntoView({ block: "nearest" });
    }
  }

  private drawRow(line: Line, index: number, layout: Layout): HTMLElement {
    const { row } = line;
    let element = this.drawn.get(row);
    if (!element) {
      const content = cells(line, layout, this.store.page.view.column !== null);
      const classes = `row is-${row.kind}${row.match ? " match" : ""}`;
      element = el("div", classes, content, { role: "row", id: `${this.id}-${row.key}`, "data-key": row.key });
      this.drawn.set(row, element);
    }
    element.style.top = `${index * ROW_HEIGHT}px`;
    element.classList.toggle("yax-cursor", row.key === this.store.cursor);
    setAll(element, {
      "aria-rowindex": index + 2,
      "aria-level": line.level + 1,
      "aria-posinset": line.position,
      "aria-setsize": line.siblings,
      "aria-selected": this.store.picked.includes(row.key),
      "aria-busy": line.loading,
      ...(row.opens && { "aria-expanded": line.open }),
    });
    return element;
  }

  /** Rows that arrive or go above the cursor do not move it on the screen. */
  private holdSteady(index: number): void {
    const { key, index: before } = this.anchor;
    const offset = before * ROW_HEIGHT - this.element.scrollTop;
    const wasInSight = key === this.store.cursor && offset >= 0 && offset < this.element.clientHeight;
    if (wasInSight && index !== before) this.element.scrollTop = index * ROW_HEIGHT - offset;
    this.anchor = { key: this.store.cursor, index };
  }

  private seek(index: number): void {
    const { element } = this;
    // From the query box, prefer the rows that are in the window, so that the box need not scroll out of it.
    const typing = element.closest(".yax-widget")?.querySelector(".yax-top:focus-within");
    const inWindow = typing ? window.innerHeight - element.getBoundingClientRect().top - 2 * ROW_HEIGHT : Infinity;
    const room = Math.min(element.clientHeight, Math.max(inWindow, 5 * ROW_HEIGHT)) - HEAD_HEIGHT;
    const top = index * ROW_HEIGHT;
    const nearest = Math.min(top, Math.max(element.scrollTop, top + ROW_HEIGHT - room));
    const isFar = Math.abs(nearest - element.scrollTop) > 2 * ROW_HEIGHT;
    element.scrollTop = isFar ? top - room / 2 : nearest;
    this.store.seeking = false;
  }

  private layOut(): Layout {
    const { lines, page } = this.store;
    const room = this.element.clientWidth;
    if (this.laidOut?.lines === lines && this.laidOut.room === room) return this.laidOut.layout;
    const layout = layOut(lines, page.view.column, room, this.ruler, getComputedStyle(this.element));
    const look = [layout.shapes, layout.inputs, layout.types, layout.bars, page.view.column].join();
    if (look !== this.laidOut?.look) {
      this.drawn.clear();
      fill(this.body, []);
      this.drawHead(layout);
    }
    this.element.style.setProperty("--yax-columns", layout.template);
    this.element.style.setProperty("--yax-width", `${layout.width}px`);
    this.laidOut = { lines, room, look, layout };
    return layout;
  }

  private drawHead(layout: Layout): void {
    const title = (classes: string, content: string | Node) => el("div", `cell ${classes}`, [content], { role: "columnheader" });
    const amount = layout.bars ? "amount barred" : "amount";
    const hadFocus = this.head.matches(":focus-within");
    fill(this.head, [
      title("name", "Name"),
      layout.types && title("type", "Type"),
      layout.inputs && title("in", "Input"),
      title("out", "Output"),
      title(amount, "Params"),
      title(amount, "FLOPs"),
      this.store.page.view.column !== null && title("heat", this.columnChooser()),
    ]);
    if (hadFocus) this.head.querySelector("select")?.focus({ preventScroll: true });
  }

  private columnChooser(): HTMLElement {
    const options = this.store.opening.columns.map((name) => new Option(name, name));
    const chooser = el("select", "chooser", options, { "aria-label": "Heat column" });
    chooser.value = this.store.view.column ?? "";
    chooser.addEventListener("change", () => this.store.look({ column: chooser.value }));
    return chooser;
  }
}
