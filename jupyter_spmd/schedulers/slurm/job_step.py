"""Allocations as steps in a job that the user holds. Nothing here ends the job itself.

One step runs the job script on the first node, as sbatch would, and the script starts the agents'.
Both carry the allocation's name.
"""

from __future__ import annotations

import re
import shlex
from dataclasses import replace

from ...protocol import records
from ...protocol.errors import SpmdError
from ...protocol.records import Record
from ...transport.remote_files import read_files
from ...transport.shell import Result, Shell
from ..base import JobState, Phase
from ..job_script.allocation import JOB_NAME_PREFIX, Plan, step_command
from .sbatch import CLEAN_ENVIRONMENT, Slurm, split_id


class Steps:
    def __init__(self, shell: Shell, folder: str) -> None:
        self._shell, self._folder = shell, folder

    def command(self, plan: Plan) -> list[str]:
        return step_command(plan)

    def submit(self, plan: Plan) -> str:
        assert plan.step is not None
        # A step that is killed runs no trap and leaves the agents' step, so both are seen to here.
        job, cluster = split_id(plan.step.job)
        watch = f"""{shlex.join(self.command(plan))}
{shlex.join(_listing(job, cluster))} |
    sed -n 's/^StepId=\\([^ ]*\\) .* Name={JOB_NAME_PREFIX}{plan.id}\\b.*/\\1/p' |
    xargs -r {shlex.join(["scancel", *cluster])}
cd {shlex.quote(self._folder)} && rm -f {records.SECRETS} && : >{records.ENDED}"""
        command = ["setsid", "sh", "-c", watch]  # which outlives the login and the kernel
        log = shlex.quote(f"{self._folder}/{records.LOG}")
        answer = self._shell.run(
            f"{CLEAN_ENVIRONMENT}hash setsid srun && {{ {shlex.join(command)} >>{log} 2>&1 & }}"
        )
        if answer.status:
            raise SpmdError(
                f"No step can be started from {self._shell.transport.name}:\n"
                f"{answer.output.strip()}\nPass host= a login node of the cluster."
            )
        return plan.step.job

    def state(self, record: Record) -> JobState:
        job = Slurm(self._shell).state(record)
        if job.phase is Phase.PENDING:  # it was running when the step began
            return JobState(Phase.ENDED, "REQUEUED", job.reason)
        if job.phase is not Phase.RUNNING:
            return job
        # In this order: a step that is missing after it has reported has ended.
        reported = read_files(self._shell, self._folder, f"{records.STAGE} {records.ENDED}")
        if records.ENDED in reported:
            return JobState(Phase.ENDED)
        steps, answer = self._steps(record)
        if not steps and answer.status:
            return JobState(Phase.UNKNOWN, reason=answer.output.strip())
        if not steps and reported:
            return JobState(Phase.ENDED)
        return replace(job, nodes=max(steps.values(), key=len, default=""))

    def cancel(self, record: Record) -> None:
        steps, answer = self._steps(record)
        if steps:
            self._note(records.REASON, "it was cancelled")
            answer = self._run(["scancel", *split_id(record.job)[1], *steps])
        if answer.status and self.state(record).phase is not Phase.ENDED:
            raise SpmdError(f"SLURM failed, so the step may still run:\n{answer.output.strip()}")
        self._note(records.ENDED, "")

    def on_first_node(self, record: Record, folder: str, command: str) -> str:
        return Slurm(self._shell).on_first_node(record, folder, command)

    def _steps(self, record: Record) -> tuple[dict[str, str], Result]:
        """The nodes of each of our steps, by its id."""
        answer = self._run(_listing(*split_id(record.job)))
        if re.search(r"not found|No steps", answer.output):
            answer = Result(0, "")
        row = rf"^StepId=(\S+\.[0-9]+) .* NodeList=(\S*) .* Name={JOB_NAME_PREFIX}{record.id}\b"
        return dict(re.findall(row, answer.output, re.MULTILINE)), answer

    def _note(self, name: str, text: str) -> None:
        path = shlex.quote(f"{self._folder}/{name}")
        self._shell.run(f"[ -e {path} ] || printf %s {shlex.quote(text)} >{path}")

    def _run(self, command: list[str]) -> Result:
        return self._shell.run(CLEAN_ENVIRONMENT + shlex.join(command))


def _listing(job: str, cluster: list[str]) -> list[str]:
    """Under stepmgr, `squeue --steps` lists none."""
    return ["scontrol", *cluster, "--oneliner", "show", "step", job]
