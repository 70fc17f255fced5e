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

export class Kernel {
  health: Health = "ready";
  // Every view of a widget, in every browser tab, hears every reply.
  private readonly prefix = Math.random().toString(36).slice(2);
  private sent = 0;
  private readonly waiting = new Map<string, (reply: Reply) => void>();
  private timer: number | undefined;

  constructor(
    private readonly model: AnyModel<Traits>,
    private readonly onHealth: () => void,
  ) {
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
      this.attempt(() => this.model.send({ id, name, args }));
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
