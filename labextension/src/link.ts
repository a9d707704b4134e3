/** One notebook's view of its kernel's allocation. docs/architecture.md has the protocol. */

import type { ISessionContext } from "@jupyterlab/apputils";
import { KernelMessage, type Kernel } from "@jupyterlab/services";
import { UUID, type JSONObject } from "@lumino/coreutils";
import { Signal } from "@lumino/signaling";

import { MIME_TYPE, NAME, VERSION } from "./protocol";
import type { Action, News, Outcome, State } from "./protocol";

const RENEW_WATCH_MS = 60_000;
const COMMAND_LASTS_S = 15;
const NOTHING: State = { allocation: null, ending: "", ranks: null };
const OTHER_VERSION =
  "The kernel has another version of jupyter_spmd than this page. Install the same one for both.";
const NO_ANSWER =
  "The kernel was lost before it answered. %spmd_status shows what became of the ranks.";

export class Link {
  /** Also once a second while there is a time limit, for the countdown. */
  readonly changed = new Signal<this, void>(this);
  state = NOTHING;

  private kernelIsAheadS = 0;
  private watchingRanks = false;
  private readonly awaited = new Map<string, { action: Action; end: (outcome: Outcome) => void }>();
  private readonly timers: number[];

  constructor(private readonly session: ISessionContext) {
    session.iopubMessage.connect((_, message) => {
      this.receive(message);
    }, this);
    session.kernelChanged.connect(() => {
      this.forget();
      this.greet();
    }, this);
    session.connectionStatusChanged.connect((_, status) => {
      if (status !== "connected") this.stopAwaiting();
      this.greet();
      this.changed.emit();
    }, this);
    session.statusChanged.connect((_, status) => {
      if (["restarting", "autorestarting", "dead"].includes(status)) this.forget();
    }, this);
    this.timers = [
      window.setInterval(() => {
        if (this.secondsLeft !== null) this.changed.emit();
      }, 1000),
      window.setInterval(() => {
        if (this.watchingRanks && this.state.allocation) this.greet();
      }, RENEW_WATCH_MS),
    ];
    this.greet();
  }

  get secondsLeft(): number | null {
    const deadline = this.state.allocation?.deadline ?? null;
    return deadline === null ? null : Math.max(0, deadline - this.kernelClock);
  }

  /** Whether news gets through, from the ranks to the kernel and from there to this page. */
  get isLive(): boolean {
    return Boolean(this.kernel && this.state.allocation?.connected);
  }

  /** The notebook's. */
  get name(): string {
    return this.session.path.split("/").at(-1) ?? "";
  }

  /** Whether the running cell was sent by another page, or by this one before a reload. */
  get isCellStranded(): boolean {
    return Boolean(this.state.cell && this.state.cell.page !== this.kernel?.clientId);
  }

  get strandedPrompt(): State["prompt"] {
    return this.isCellStranded ? this.state.prompt : null;
  }

  answer(value: string): void {
    const request = {} as KernelMessage.IInputReplyMsg["parent_header"]; // the other page has it
    if (this.strandedPrompt) this.kernel?.sendInputReply({ status: "ok", value }, request);
  }

  get underWay(): Action | undefined {
    return [...this.awaited.values()].at(-1)?.action;
  }

  /** The kernel asks the ranks where they are only while some page wants to know. */
  watchRanks(wanted: boolean): void {
    if (wanted === this.watchingRanks) return;
    this.watchingRanks = wanted;
    if (this.state.allocation) this.greet();
  }

  /** Asks for a rank's text in the running cell's widget. */
  expand(rank: number | null): void {
    if (this.kernel) send(this.kernel, { action: "expand", rank });
  }

  /** Resolves to what happened, or rejects with why it did not. */
  async command(action: Action, allocation: string): Promise<string> {
    const kernel = this.kernel;
    if (!kernel) throw new Error("Nothing was done: this page is not connected to the kernel.");
    const id = UUID.uuid4();
    const { ok, text } = await new Promise<Outcome>((end) => {
      send(kernel, { action, id, allocation, expires: this.kernelClock + COMMAND_LASTS_S });
      this.awaited.set(id, { action, end });
      this.changed.emit();
    });
    this.awaited.delete(id);
    this.changed.emit();
    if (!ok) throw new Error(text);
    return text;
  }

  dispose(): void {
    this.timers.forEach((timer) => {
      window.clearInterval(timer);
    });
    this.watchRanks(false);
    this.forget();
    Signal.clearData(this);
  }

  get kernel(): Kernel.IKernelConnection | null {
    const kernel = this.session.session?.kernel;
    return kernel?.connectionStatus === "connected" && kernel.status !== "dead" ? kernel : null;
  }

  private get kernelClock(): number {
    return Date.now() / 1000 + this.kernelIsAheadS;
  }

  /** Asks for the state. Kernels for other languages may not expect this on their control channel. */
  private greet(): void {
    void this.kernel?.spec.then((spec) => {
      if (this.kernel && (this.state.allocation || spec?.language.toLowerCase() === "python")) {
        send(this.kernel, { action: "watch", ranks: this.watchingRanks });
      }
    });
  }

  private receive(message: KernelMessage.IMessage): void {
    const isOfCell = (message.parent_header as { msg_type?: string }).msg_type === "execute_request";
    // After a prompt that the kernel has withdrawn, JupyterLab would refuse to run any cell.
    if (isOfCell && KernelMessage.isStatusMsg(message)) this.kernel?.removeInputGuard();
    if (!KernelMessage.isUpdateDisplayDataMsg(message)) return;
    const news = message.content.data[MIME_TYPE] as unknown as News | undefined;
    if (!news) return;
    if (news.version !== VERSION) {
      this.show({ ...NOTHING, ending: OTHER_VERSION });
      return;
    }
    this.kernelIsAheadS = news.clock - Date.now() / 1000;
    if (news.outcome) this.awaited.get(news.outcome.id)?.end(news.outcome);
    if (news.state) {
      const isNew = news.state.allocation && news.state.allocation.id !== this.state.allocation?.id;
      this.show(news.state);
      if (isNew && this.watchingRanks) this.greet();
    }
  }

  private forget(): void {
    this.stopAwaiting();
    this.show(NOTHING);
  }

  private stopAwaiting(): void {
    this.awaited.forEach(({ end }, id) => {
      end({ id, ok: false, text: NO_ANSWER });
    });
  }

  private show(state: State): void {
    this.state = state;
    this.changed.emit();
  }
}

function send(kernel: Kernel.IKernelConnection, request: JSONObject): void {
  const message = KernelMessage.createMessage<KernelMessage.IInfoRequestMsg>({
    msgType: "kernel_info_request",
    channel: "shell",
    session: kernel.clientId,
    username: kernel.username,
    content: {},
    metadata: { [NAME]: request },
  });
  // The types know this request on the shell channel only.
  const onControl = { ...message, channel: "control" } as unknown as KernelMessage.IControlMessage;
  kernel.sendControlMessage(onControl, true).done.catch(() => {
    // The kernel has gone, which the session's signals report.
  });
}
