// A picture that is dragged to pan, and zoomed by Ctrl+wheel, a pinch or the keys.

import { el, fill } from "./dom";

const MARGIN = 16;
const READABLE = 0.85;
const KEY_STEP = 60;
const DRAG_THRESHOLD = 4;

export class PanZoom {
  private readonly sheet = el("div", "sheet");
  readonly element = el("div", "canvas", [this.sheet], { tabindex: 0, role: "img", "aria-label": "Dataflow graph" });
  private x = 0;
  private y = 0;
  private scale = 1;

  constructor() {
    this.element.addEventListener("pointerdown", (event) => this.drag(event));
    this.element.addEventListener("keydown", (event) => this.press(event));
    this.element.addEventListener("wheel", (event) => this.wheel(event), { passive: false });
  }

  show(picture: Element | null): void {
    fill(this.sheet, [picture]);
    this.fit(READABLE);
  }

  /** A picture that would be smaller than `least` starts at its top instead. */
  fit(least = 0): void {
    const { clientWidth, clientHeight } = this.element;
    const { offsetWidth, offsetHeight } = this.sheet;
    if (!offsetWidth) return;
    const across = Math.min(1.25, (clientWidth - 2 * MARGIN) / offsetWidth);
    this.scale = Math.min(across, Math.max(least, (clientHeight - 2 * MARGIN) / offsetHeight));
    const top = Math.max(MARGIN, (clientHeight - offsetHeight * this.scale) / 2);
    this.moveTo((clientWidth - offsetWidth * this.scale) / 2, top);
  }

  /** The point at `x`, `y` stays where it is. */
  zoom(by: number, x = this.element.clientWidth / 2, y = this.element.clientHeight / 2): void {
    const factor = Math.min(8, Math.max(0.02, this.scale * by)) / this.scale;
    this.scale *= factor;
    this.moveTo(x - (x - this.x) * factor, y - (y - this.y) * factor);
  }

  private moveTo(x: number, y: number): void {
    [this.x, this.y] = [x, y];
    this.sheet.style.transform = `translate(${x}px, ${y}px) scale(${this.scale})`;
  }

  private drag(start: PointerEvent): void {
    if (start.button !== 0) return;
    const { x, y } = this;
    const ended = new AbortController();
    const move = (event: PointerEvent) => {
      const [dx, dy] = [event.clientX - start.clientX, event.clientY - start.clientY];
      if (Math.hypot(dx, dy) > DRAG_THRESHOLD) this.element.setPointerCapture(start.pointerId);
      if (this.element.hasPointerCapture(start.pointerId)) this.moveTo(x + dx, y + dy);
    };
    const options = { signal: ended.signal };
    window.addEventListener("pointermove", move, options);
    window.addEventListener("pointerup", () => ended.abort(), options);
    window.addEventListener("pointercancel", () => ended.abort(), options);
  }

  /** A plain wheel scrolls the notebook until the picture has been clicked, and then the picture. */
  private wheel(event: WheelEvent): void {
    const zooms = event.ctrlKey || event.metaKey;
    if (!zooms && !this.element.matches(":focus")) return;
    event.preventDefault();
    if (!zooms) return this.moveTo(this.x - event.deltaX, this.y - event.deltaY);
    const box = this.element.getBoundingClientRect();
    const delta = Math.max(-50, Math.min(50, event.deltaY));
    this.zoom(Math.exp(-delta / 200), event.clientX - box.left, event.clientY - box.top);
  }

  private press(event: KeyboardEvent): void {
    const pan = (dx: number, dy: number) => () => this.moveTo(this.x + dx * KEY_STEP, this.y + dy * KEY_STEP);
    const actions: Record<string, () => void> = {
      ArrowLeft: pan(1, 0),
      ArrowRight: pan(-1, 0),
      ArrowUp: pan(0, 1),
      ArrowDown: pan(0, -1),
      "+": () => this.zoom(1.25),
      "=": () => this.zoom(1.25),
      "-": () => this.zoom(0.8),
      "0": () => this.fit(),
    };
    const action = actions[event.key];
    if (!action || event.ctrlKey || event.metaKey) return;
    event.preventDefault();
    action();
  }
}
