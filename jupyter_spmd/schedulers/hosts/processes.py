"""Jobs on a plain host: the job script, run by bash in the background there."""

from __future__ import annotations

import shlex

from ...protocol import records
from ...protocol.errors import SpmdError
from ...protocol.records import Record
from ...transport.shell import Shell
from ..base import JobState, Phase
from ..job_script.allocation import Plan, start_in_background

_TERM_GRACE_TENTHS = 300  # as under SLURM, for a last snapshot


class PlainHost:
    """A job's id is the process id of its script, which leads a process group."""

    def __init__(self, shell: Shell) -> None:
        self._shell = shell

    def command(self, plan: Plan) -> list[str]:
        if plan.request.container:
            raise SpmdError(
                "container= needs SLURM with the pyxis plugin. On a plain host, give the "
                'container\'s own command as a prefix, such as wrap="apptainer exec --nv x.sif".'
            )
        return ["bash", "-l", f"{plan.folder}/{records.SCRIPT}"]

    def submit(self, plan: Plan) -> str:
        answer = self._shell.run(start_in_background(self.command(plan), plan.folder))
        if not (job := answer.output.strip().rpartition("\n")[2]).isdecimal():
            raise SpmdError(f"{self._shell.transport.name} started nothing:\n{answer.output}")
        return job

    def state(self, record: Record) -> JobState:
        found = self.jobs_named(record.id)
        return JobState(Phase.RUNNING, job=found[0]) if found else JobState(Phase.ENDED)

    def jobs_named(self, prefix: str) -> list[str]:
        return self._shell.run(_scripts(prefix)).output.split()

    def cancel(self, record: Record) -> None:
        self._shell.run(f"""for group in $({_scripts(record.id)}); do
            kill -TERM -- -$group
            for _ in {{1..{_TERM_GRACE_TENTHS}}}; do kill -0 -- -$group && sleep 0.1 || break; done
            kill -KILL -- -$group
        done""")

    def on_first_node(self, record: Record, folder: str, command: str) -> str:
        return f"exec {command}"


def _scripts(prefix: str) -> str:
    """Shell that lists them by what they run, since a process id may have been used again."""
    pattern = shlex.quote(f"/allocations/{prefix}[0-9a-f]*/(host-[0-9]+/)?job[.]sh$")
    return f"""for file in $(grep -lszE {pattern} /proc/[0-9]*/cmdline); do
        read -r pid name _ _ group _ <"${{file%/*}}/stat" && [ "$name $pid" = "(bash) $group" ] &&
            echo $pid
    done 2>/dev/null"""
