// One view's state, and everything a user can do to it. The components only draw it.

import type { AnyModel } from "@anywidget/types";
import { Kernel } from "./kernel";
import { type Calls, type Details, type Key, type Opening, type Page, ROOT, type Row, type Swept, type Traits, type View } from "./protocol";

/** A row in its place in the unfolded tree. */
export interface Line {
  row: Row;
  level: number;
  parent: Line | null;
  position: number;
  siblings: number;
  open: boolean;
  loading: boolean;
}

type Aim = Omit<Calls["page"][0], "view" | "open">;

export class Store {
  readonly kernel: Kernel;
  readonly opening: Opening;
  /** What the user has asked for. `page.view` is what the kernel last answered. */
  view: View;
  page: Page;
  lines: Line[] = [];
  picked: Key[];
  details: Details | null;
  cursor: Key;
  /** Set when the table should scroll the cursor into sight. */
  seeking = true;
  match = 0;
  tab: "tree" | "graph" = "tree";
  failure = "";
  /** What the details are to draw as soon as they show. */
  swept: Swept | null = null;
  /** The query that `page.found` is about. */
  answered: string;

  private readonly open: Set<Key>;
  /** Opened by the query and not by the user, so they close again when it changes. */
  private readonly borrowed = new Set<Key>();
  private readonly listeners: (() => void)[] = [];
  private readonly requested = new Set<Row>();
  private fetching = false;
  private queued: Aim | null = null;

  constructor(model: AnyModel<Traits>) {
    this.kernel = new Kernel(model, () => this.changed());
    this.opening = model.get("_opening");
    this.page = { ...this.opening.page, lists: { ...this.opening.page.lists } };
    this.view = this.page.view;
    this.answered = this.view.query;
    this.open = new Set(this.opening.open);
    this.borrow(this.page.revealed);
    this.details = this.opening.details;
    this.picked = this.details ? [this.details.key] : [];
    this.cursor = this.page.target ?? ROOT;
    this.unfold();

    const follow = () => {
      this.search(model.get("query"));
      const picked = model.get("_picked");
      if (picked.join() !== this.picked.join()) this.jump(picked);
    };
    model.on("change:query", () => this.search(model.get("query")));
    model.on("change:_picked", follow);
    follow();
  }

  watch(listener: () => void): void {
    this.listeners.push(listener);
    listener();
  }

  search(query: string): void {
    if (query === this.view.query) return;
    this.match = 0;
    this.look({ query }, { match: 0, spread: true });
    this.kernel.share("query", query);
  }

  step(by: number): void {
    const count = this.page.found.count;
    const fresh = this.view.query.includes("$"); // a variable may have another value by now
    if (count) this.match = (this.match + by + count) % count;
    if (count || fresh) this.look({}, { match: this.match, fresh });
  }

  async showSwept(cell: Calls["swept"][0]): Promise<void> {
    this.swept = await this.ask("swept", cell);
    this.details = null; // so that they are drawn anew
    if (this.swept) this.jump([this.swept.key]);
  }

  look(change: Partial<View>, aim: Aim = {}): void {
    this.view = { ...this.view, ...change };
    this.queued = { ...(this.queued?.spread && { spread: true, match: this.match }), ...aim };
    this.changed();
    if (!this.fetching) void this.fetchPages();
  }

  /** What is in sight stays so, though rows such as `scan` come and go above it. */
  togglePrimitives(): void {
    const keep = this.lines.filter((line) => line.open).map((line) => line.row.key);
    this.look({ primitives: !this.view.primitives, pinned: [] }, { keep, reveal: this.cursor });
  }

  showTab(tab: Store["tab"]): void {
    this.tab = tab;
    this.seeking = true;
    this.changed();
  }

  moveTo(line: Line | null | undefined): void {
    if (!line) return;
    this.cursor = line.row.key;
    this.seeking = true;
    this.changed();
  }

  setOpen(row: Row, open: boolean): void {
    if (!row.opens) return;
    this.borrowed.clear();
    if (open) this.expand(row);
    else this.open.delete(row.key);
    this.unfold();
  }

  pick(keys: Key[]): void {
    this.borrowed.clear();
    this.picked = keys;
    this.kernel.share("_picked", keys);
    const key = keys.at(-1);
    if (key === undefined) this.details = null;
    else if (key !== this.details?.key) void this.fetchDetails(key);
    this.changed();
  }

  /** Picks nodes that may be folded away, or hidden by the view. */
  jump(keys: Key[]): void {
    const reveal = keys.at(-1);
    if (reveal !== undefined) this.look({ pinned: keys }, { reveal });
    this.pick(keys);
  }

  private expand(row: Row): void {
    this.open.add(row.key);
    // Whoever opens a run wants all of it.
    const inside = row.kind === "run" ? this.page.lists[row.key] : undefined;
    for (const rest of inside ?? []) if (rest.kind === "more") this.open.add(rest.key);
  }

  private async fetchChildren(row: Row): Promise<void> {
    const page = this.page;
    this.requested.add(row);
    const lists = await this.ask("children", { view: page.view, key: row.key });
    this.requested.delete(row);
    if (page !== this.page) return;
    page.lists = { ...lists, ...page.lists };
    if (!lists?.[row.key]) this.open.delete(row.key);
    else if (this.open.has(row.key)) this.expand(row);
    this.unfold();
  }

  private async fetchDetails(key: Key): Promise<void> {
    const details = await this.ask("details", { key, column: this.view.column });
    if (key !== this.picked.at(-1)) return;
    this.seeking ||= !this.details; // a panel that opens below takes rows from the table
    this.details = details;
    this.changed();
  }

  /** One request at a time, so that typing at a busy kernel leaves no backlog. */
  private async fetchPages(): Promise<void> {
    this.fetching = true;
    while (this.queued) {
      const aim = this.queued;
      this.queued = null;
      const page = await this.ask("page", { view: this.view, open: [...this.open], ...aim });
      if (page) this.adopt(page, aim);
    }
    this.fetching = false;
    this.changed();
  }

  private adopt(page: Page, aim: Aim): void {
    const { hottest, view } = this.page;
    const { primitives, only, column } = view;
    this.answered = page.view.query;
    if (page.found.error && page.view.primitives === primitives && page.view.only === only && page.view.column === column) {
      // Half a query should not make the tree jump.
      this.page.found = page.found;
      return;
    }
    if (aim.spread) {
      for (const key of this.borrowed) this.open.delete(key);
      this.borrowed.clear();
    }
    this.page = page;
    this.match %= page.found.count || 1;
    this.borrow(page.revealed);
    if (aim.reveal !== undefined) this.borrowed.clear();
    this.cursor = page.target ?? this.cursor;
    this.seeking ||= page.target !== null;
    this.unfold();
    if (page.view.column !== column) this.followColumn(hottest);
  }

  /** A selection that was made for being the hottest moves to what is hottest now. The user's own stays. */
  private followColumn(wasHottest: Key | null): void {
    const { hottest } = this.page;
    const key = this.picked.at(-1);
    if (hottest !== null && hottest !== wasHottest && this.picked.join() === wasHottest) this.jump([hottest]);
    else if (key !== undefined) void this.fetchDetails(key);
  }

  private borrow(keys: Key[]): void {
    for (const key of keys) {
      if (!this.open.has(key)) this.borrowed.add(key);
      this.open.add(key);
    }
  }

  private async ask<Name extends keyof Calls>(name: Name, args: Calls[Name][0]): Promise<Calls[Name][1] | null> {
    try {
      const result = await this.kernel.call(name, args);
      this.failure = "";
      return result;
    } catch (error) {
      this.failure = (error as Error).message;
      return null;
    }
  }

  private unfold(): void {
    const { lists, root } = this.page;
    const lines: Line[] = [];
    const visit = (list: Row[], parent: Line | null) => {
      const rows = list.flatMap((row) => (row.kind === "more" && this.open.has(row.key) && lists[row.key]) || row);
      rows.forEach((row, index) => {
        const open = row.opens && this.open.has(row.key);
        const children = lists[row.key];
        const level = parent ? parent.level + 1 : 0;
        const line = { row, level, parent, position: index + 1, siblings: rows.length, open, loading: open && !children };
        lines.push(line);
        if (open && children) visit(children, line);
      });
    };
    visit([root], null);
    // When the cursor's row has gone, it moves to the row that took its place, or else to an ancestor.
    const shown = new Set(lines.map((line) => line.row.key));
    const was = this.lines.findIndex((line) => line.row.key === this.cursor);
    if (!shown.has(this.cursor)) {
      let line = this.lines[was] ?? null;
      if (line?.row.kind === "more" && shown.has(lists[this.cursor]?.[0]?.key ?? "")) line = lines[was] ?? null;
      while (line && !shown.has(line.row.key)) line = line.parent;
      this.cursor = line?.row.key ?? ROOT;
    }
    this.lines = lines;
    for (const { row, loading } of lines) if (loading && !this.requested.has(row)) void this.fetchChildren(row);
    this.changed();
  }

  private changed(): void {
    for (const listener of this.listeners) listener();
  }
}
