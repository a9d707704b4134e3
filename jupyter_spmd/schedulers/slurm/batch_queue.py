"""SLURM's commands for batch jobs: one call for a whole sweep."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from ...options.batch_request import BatchRequest
from ...protocol.batch_records import RunRecord
from ...protocol.errors import SpmdError
from ...transport.shell import Result, Shell
from ..job_script.allocation import JOB_NAME_PREFIX, Plan
from ..job_script.batch import sbatch_command
from .sbatch import Slurm, read_seconds, remedy_for, split_id

_MARK = "spmd-run|"
_AT_ONCE = 1000  # names in one argument, whose length is limited


@dataclass(frozen=True)
class Row:
    """What SLURM says of a job. With no `state`, it has forgotten the job or gave no answer."""

    job: str = ""
    state: str = ""
    left: int | None = None
    reason: str = ""
    remedy: str = ""  # for a job that would pend for ever, what to change
    is_answer: bool = True


class Submission(Slurm):
    _IF_UNSURE = "Do not submit it again before you know."

    def __init__(self, shell: Shell, batch: BatchRequest) -> None:
        super().__init__(shell)
        self._batch = batch

    def command(self, plan: Plan) -> list[str]:
        return sbatch_command(plan, self._batch)

    def _run(self, command: list[str], before: str = "") -> Result:
        return super()._run(command, f"{before}unset SBATCH_SIGNAL\n")


class Queue(Slurm):
    def rows(self, records: Iterable[RunRecord]) -> dict[str, Row]:
        """By the runs' ids. Jobs are asked for by name, since SLURM uses its ids again."""
        found: dict[str, Row] = {}
        for ids, cluster in _by_cluster(records):
            names = ",".join(JOB_NAME_PREFIX + each for each in ids)
            flags = ["--noheader", "--all", "--states=all", f"--format={_MARK}%j|%A|%T|%L|%P|%r"]
            answer = self._run(["squeue", *flags, f"--name={names}", *cluster])
            silence = Row(reason=answer.output.strip(), is_answer=False)
            found |= dict.fromkeys(ids, silence if answer.status else Row())
            for line in answer.output.splitlines():
                if line.startswith(_MARK):
                    _, name, job, state, left, partitions, reason = line.strip().split("|", 6)
                    # With several partitions, the reason is only one partition's.
                    is_certain = state == "PENDING" and "," not in partitions
                    found[name.removeprefix(JOB_NAME_PREFIX)] = Row(
                        job,
                        state,
                        read_seconds(left),
                        "" if reason == "None" else reason,
                        remedy_for(reason) if is_certain else "",
                    )
        return found

    def cancel_all(self, jobs: Iterable[str]) -> None:
        """`jobs` are as in a record."""
        numbers = defaultdict(list)
        for number, cluster in map(split_id, jobs):
            numbers[tuple(cluster)].append(number)
        for flags, chosen in numbers.items():
            answer = self._run(["scancel", "--quiet", *flags, *chosen])
            if answer.status:
                raise SpmdError(
                    f"scancel failed, so jobs may still run:\n{answer.output.strip()}\nTry again."
                )


def _by_cluster(records: Iterable[RunRecord]) -> Iterator[tuple[list[str], tuple[str, ...]]]:
    groups = defaultdict(list)
    for record in records:
        groups[tuple(split_id(record.job)[1])].append(record.id)
    for cluster, ids in groups.items():
        for start in range(0, len(ids), _AT_ONCE):
            yield ids[start : start + _AT_ONCE], cluster
