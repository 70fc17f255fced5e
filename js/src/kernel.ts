// Requests and replies over the widget's custom messages, and what their delay says about the kernel.

import type { AnyModel } from "@anywidget/types";
import type { Calls, Traits } from "./protocol";

export type Health = "ready" | "busy" | "gone";

const PATIENCE_MS = 700;

interface Reply {
  id: string;
  result?: unknown;
  error?: string;
}

/**
 * If the page stalls for 2 s while a widget loads, anywidget still draws it, but fails on every later message from the
 * kernel. Those then go straight to the handler of ipywidgets, which anywidget's only waits to call.
 */
async function listenDespiteSlowLoad(model: AnyModel<Traits>): Promise<void> {
  const whole: any = await model.widget_manager.get_model(model.get("_token"));
  await whole._handle_comm_msg({ content: { data: {} } }).catch(() => {
    const base = Object.getPrototypeOf(Object.getPrototypeOf(whole));
    whole.comm.on_msg(base._handle_comm_msg.bind(whole));
  });
}

export class Kernel {
  health: Health = "ready";
  // Every view of a widget, in every browser tab, hears every reply.
  private readonly prefix = Math.random().toString(36).slice(2);
  private sent = 0;
  private readonly waiting = new Map<string, (reply: Reply) => void>();
  private timer: number | undefined;
  private readonly listening: Promise<void>;

  constructor(
    private readonly model: AnyModel<Traits>,
    private readonly onHealth: () => void,
  ) {
    this.listening = listenDespiteSlowLoad(model).catch(() => {}); // other hosts have no such model, nor its limit
    model.on("msg:custom", (reply: Reply) => this.receive(reply));
    // Jupyter fires these on a restart or a shutdown. Other hosts only fall silent.
    model.on("comm_live_update", () => this.setHealth("gone"));
    model.on("comm:close", () => this.setHealth("gone"));
  }

  call<Name extends keyof Calls>(name: Name, args: Calls[Name][0]): Promise<Calls[Name][1]> {
    const id = `${this.prefix}-${this.sent++}`;
    return new Promise((resolve, reject) => {
      this.waiting.set(id, ({ result, error }) =>
        error === undefined ? resolve(result as Calls[Name][1]) : reject(new Error(error)),
      );
      this.timer ??= window.setInterval(() => this.worry(), PATIENCE_MS);
      void this.listening.then(() => this.attempt(() => this.model.send({ id, name, args })));
    });
  }

  share<Name extends "query" | "_picked">(name: Name, value: Traits[Name]): void {
    this.model.set(name, value);
    this.attempt(() => this.model.save_changes());
  }

  dispose(): void {
    window.clearInterval(this.timer);
    this.timer = undefined;
  }

  private attempt(send: () => void): void {
    try {
      send();
    } catch {
      this.setHealth("gone");
    }
  }

  private receive(reply: Reply): void {
    const settle = this.waiting.get(reply.id);
    if (!settle) return;
    this.waiting.delete(reply.id);
    if (!this.waiting.size) this.dispose();
    this.setHealth("ready");
    settle(reply);
  }

  private worry(): void {
    // Only Jupyter's manager has `kernel`, and it is null after a shutdown.
    const kernel = (this.model.widget_manager as { kernel?: { status: string } | null } | undefined)?.kernel;
    const gone = this.health === "gone" || kernel === null || /dead|restarting/.test(kernel?.status ?? "");
    this.setHealth(gone ? "gone" : "busy");
  }

  private setHealth(health: Health): void {
    if (health === this.health) return;
    this.health = health;
    this.onHealth();
  }
}
