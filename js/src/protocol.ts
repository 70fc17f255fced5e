// What the page and the kernel say to each other. The other half is yax_nb/_views/widget/session.py.

/** Names a row: a node by its number in document order, or a group of siblings. */
export type Key = string;
export const ROOT: Key = "0";

export type Shape = [dtype: string, dims: string];
export type Amount = [text: string, share: number];

export interface Row {
  key: Key;
  /** A `more` row stands for the rest of a run, and gives way to its children once opened. */
  kind: "root" | "module" | "function" | "flow" | "primitive" | "run" | "more" | "range";
  name: string;
  type: string;
  hue: number | null;
  /** The first few shapes, and how many there are. */
  ins: [Shape[], number];
  outs: [Shape[], number];
  params: Amount;
  flops: Amount;
  badges: [kind: string, text: string][];
  opens: boolean;
  match: boolean;
  /** Matches below this row. */
  hits: number;
  /** `own` is false where the value is the largest one inside the row. */
  heat: [text: string, share: number, own: boolean] | null;
}

/** All that decides which rows there are. */
export interface View {
  query: string;
  primitives: boolean;
  only: boolean;
  column: string | null;
  /** Nodes to show even if the view would hide them. */
  pinned: Key[];
}

export interface Found {
  /** Null when nothing was asked for, or the answer is not a set of nodes. */
  count: number | null;
  note: string;
  error: string;
}

export interface Page {
  view: View;
  root: Row;
  lists: Record<Key, Row[]>;
  /** Rows that had to open to bring the target, or the matches, into sight. */
  revealed: Key[];
  target: Key | null;
  found: Found;
  heatNote: string;
  hottest: Key | null;
}

export interface Link {
  key: Key;
  label: string;
}

/** A list that was cut short, and how many entries it lost. */
export type Some<T> = [T[], number];

export interface Details {
  key: Key;
  name: string;
  type: string;
  hue: number | null;
  note: string;
  xpath: string;
  like: string;
  figures: [value: string, unit: string][];
  fields: [name: string, value: string][];
  attrs: [name: string, value: string][];
  inputs: Some<Shape>;
  outputs: Some<Shape>;
  weights: Some<{ name: string; shape: Shape; notes: string[] }>;
  producers: Some<Link>;
  consumers: Some<Link>;
  /** What the kernel can compute and draw. Nothing unless it has the arguments of the call. */
  drawable: string[];
  measured: { columns: string[]; rows: Some<string[]>; note: string } | null;
  source: { place: string; lines: [kind: string, text: string][][]; marked: number | null } | null;
}

/** What an axis is in a picture. */
export type Role = "tiles" | "down" | "across" | "colour" | "one";
export type Wish = [role: Role, start: number, stop: number];

/** One array: a picture of it or of a part, and figures of the whole. */
export interface Tensor {
  choices: Some<string>;
  index: number;
  note: string;
  /** `step` elements share a cell. */
  axes: { name: string; size: number; role: Role; start: number; stop: number; step: number; labels: string[] | null }[];
  figures: [value: string, name: string][];
  /** Of the finite elements, if there are any. */
  histogram: { low: string; high: string; counts: number[] } | null;
  /** Float64 in base 64, by tile, row, column and colour. */
  values: string;
  scale: [low: number, high: number];
}

/** What a cell of a sweep's heat map stands for. */
export interface Swept {
  key: Key;
  kind: string;
  at: [axis: number, index: number][];
}

/** Sent with the widget, so that it draws and unfolds while the kernel runs later cells. */
export interface Opening {
  page: Page;
  open: Key[];
  summary: string;
  columns: string[];
  details: Details | null;
  /** Marks the heat map of the sweep that this widget shows. */
  sweep: string | null;
}

export interface Picture {
  file: string;
  svg: string;
  title: string;
  /** The modules around the node that was drawn, the outermost first. */
  above: Link[];
}

export interface Calls {
  page: [{ view: View; open: Key[]; reveal?: Key; match?: number; spread?: boolean; keep?: Key[]; fresh?: boolean }, Page];
  children: [{ view: View; key: Key }, Record<Key, Row[]>];
  details: [{ key: Key; column: string | null }, Details];
  /** With no `index` the model runs anew. */
  tensor: [{ key: Key; kind: string; index: number | null; axes: Wish[] | null; at?: Swept["at"] }, Tensor];
  swept: [{ xpath: string; iteration: number; position: number[] }, Swept];
  starter: [{ keys: Key[] }, { text: string; note: string }];
  /** `around` asks for the small operations that share a box with the node. */
  graph: [{ query: string; key: Key; depth: number | null; around: boolean; column: string | null }, Picture];
  locate: [{ xpath: string }, Key | null];
}

export interface Traits {
  query: string;
  _picked: Key[];
  _opening: Opening;
  /** The model's id. It also marks the static trees that were displayed with this widget. */
  _token: string;
}
