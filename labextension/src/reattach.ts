/** Running an allocation's %allocate line for the user, without a cell. */

import { InputDialog, Notification, showErrorMessage } from "@jupyterlab/apputils";
import { KernelMessage } from "@jupyterlab/services";

import type { KnownJob } from "./known";
import type { Link } from "./link";

const OUTCOME_SHOWS_MS = 5000;

export async function returnTo(job: KnownJob, link: Link): Promise<void> {
  const failure = `Could not attach ${link.name}`;
  const kernel = link.kernel;
  if (!kernel) return showErrorMessage(failure, "This page is not connected to the kernel.");
  const code = `%load_ext jupyter_spmd\n${job.line}`;
  const run = kernel.requestExecute({ code, store_history: false, allow_stdin: true });
  run.onStdin = async (request) => {
    if (!KernelMessage.isInputRequestMsg(request)) return;
    const options = { title: `Log in for ${job.title}`, label: request.content.prompt };
    const { value } = await (request.content.password
      ? InputDialog.getPassword(options)
      : InputDialog.getText(options));
    if (value === null) await kernel.interrupt();
    else kernel.sendInputReply({ status: "ok", value }, request.header);
  };
  const notification = Notification.emit(`Attaching ${link.name}…`, "in-progress", {
    autoClose: false,
  });
  const reply = await run.done.catch(() => null).finally(() => {
    Notification.dismiss(notification);
  });
  if (reply?.content.status === "ok") {
    Notification.success(`${job.title} is attached to ${link.name}.`, { autoClose: OUTCOME_SHOWS_MS });
  } else {
    const cause = reply?.content.status === "error" && reply.content.evalue;
    await showErrorMessage(failure, cause || "The kernel did not run it. Try again.");
  }
}
