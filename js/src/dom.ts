// Elements are built from text nodes and attributes, never from markup, so a model's names stay text.

type Child = Node | string | null | false;
type Attributes = Record<string, string | number>;

export function el<Tag extends keyof HTMLElementTagNameMap>(
  tag: Tag,
  classes: string,
  children: Child[] = [],
  attributes: Attributes = {},
): HTMLElementTagNameMap[Tag] {
  const element = document.createElement(tag);
  if (classes) element.className = classes.replace(/\S+/g, "yax-$&");
  fill(element, children);
  setAll(element, attributes);
  return element;
}

export function fill(element: Element, children: Child[]): void {
  element.replaceChildren(...children.filter((child) => child !== null && child !== false));
}

/** A message from the kernel, with what it has in backticks as code. */
export function sentence(text: string): Child[] {
  return text.split(/`([^`\n]+)`/).map((part, at) => (at % 2 ? el("code", "literal", [part]) : part));
}

export function setAll(element: Element, attributes: Record<string, string | number | boolean>): void {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, String(value));
}

export function button(title: string, children: Child[], onClick: () => void): HTMLButtonElement {
  const element = el("button", "button", children, { type: "button", title });
  if (!element.textContent) element.setAttribute("aria-label", title);
  element.addEventListener("click", onClick);
  return element;
}

const ICONS = {
  right: "M6 4l4 4-4 4",
  up: "M4 10l4-4 4 4",
  down: "M4 6l4 4 4-4",
  close: "M4 4l8 8M12 4l-8 8",
  search: "M10.5 10.5L14 14M11.5 7a4.5 4.5 0 1 1-9 0a4.5 4.5 0 0 1 9 0",
  copy: "M6 6h7v7H6zM3.5 10H3V3h7v.5",
  plus: "M8 3.5v9M3.5 8h9",
  minus: "M3.5 8h9",
  fit: "M3 6V3h3M10 3h3v3M13 10v3h-3M6 13H3v-3",
  expand: "M9.5 3H13v3.5M13 3L9 7M6.5 13H3V9.5M3 13l4-4",
  download: "M8 2.5v8M4.5 7.5L8 11l3.5-3.5M3 13.5h10",
  more: "M3.5 8h.5M7.75 8h.5M12 8h.5",
};

export function icon(name: keyof typeof ICONS): SVGElement {
  const namespace = "http://www.w3.org/2000/svg";
  const svg = document.createElementNS(namespace, "svg");
  setAll(svg, { viewBox: "0 0 16 16", class: "yax-icon", "aria-hidden": true });
  svg.appendChild(document.createElementNS(namespace, "path")).setAttribute("d", ICONS[name]);
  return svg;
}
