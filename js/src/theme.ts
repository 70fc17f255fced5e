// Colours follow the host through CSS variables. Only a Graphviz picture needs to be told that it is dark.

import { el } from "./dom";

/** Hosts announce a change of theme in different ways, but in all of them the text changes colour. */
export function followTheme(root: HTMLElement): void {
  const probe = root.appendChild(el("span", "probe"));
  const update = () => {
    const [red = 0, green = 0, blue = 0] = (getComputedStyle(probe).color.match(/[\d.]+/g) ?? []).map(Number);
    root.dataset.theme = red + green + blue > 3 * 128 ? "dark" : "light";
  };
  probe.addEventListener("transitionend", update);
  probe.addEventListener("animationend", update);
}
