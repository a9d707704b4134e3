/** The allocations that the server's machine has used and not seen end. See jupyter_spmd/server.py. */

import type { NotebookPanel } from "@jupyterlab/notebook";
import { ServerConnection, type ServiceManager } from "@jupyterlab/services";
import { Signal } from "@lumino/signaling";

const POLL_MS = 4000;

export interface KnownJob {
  id: string;
  title: string;
  /** The magic that re-attaches to it. */
  line: string;
  ranks: number;
  /** As the next, of the latest to attach. */
  notebook: string;
  kernel: string;
  attached: boolean;
  /** In seconds, as is `linger`. */
  left: number | null;
  linger: number | null;
}

export class Known {
  readonly changed = new Signal<this, void>(this);
  jobs: KnownJob[] = [];

  constructor(private readonly services: ServiceManager.IManager) {
    void this.poll();
  }

  /** The one that this notebook had before its kernel was restarted or replaced. */
  leftBehindBy({ sessionContext }: NotebookPanel): KnownJob | undefined {
    const { path, session } = sessionContext;
    return this.jobs.find(
      (job) =>
        !job.attached &&
        (job.kernel === session?.kernel?.id ||
          (!this.sessionOf(job) && `/${job.notebook}`.endsWith(`/${path}`))),
    );
  }

  /** Its present name, if it is open. */
  notebookOf(job: KnownJob): string {
    return (this.sessionOf(job)?.path ?? job.notebook).split(/[/\\]/).at(-1) ?? "";
  }

  private sessionOf(job: KnownJob): { path: string } | undefined {
    return [...this.services.sessions.running()].find(({ kernel }) => kernel?.id === job.kernel);
  }

  private async poll(): Promise<void> {
    const settings = this.services.serverSettings;
    // Or an open page would keep an idle server from being culled.
    const url = `${settings.baseUrl}jupyter-spmd/allocations?no_track_activity=1`;
    const request = document.hidden ? null : ServerConnection.makeRequest(url, {}, settings);
    const response = await request?.catch(() => null);
    if (response?.status === 404) return; // the server was started before the install
    if (response?.ok) {
      this.jobs = (await response.json().catch(() => this.jobs)) as KnownJob[];
      this.changed.emit();
    }
    window.setTimeout(() => void this.poll(), POLL_MS);
  }
}
