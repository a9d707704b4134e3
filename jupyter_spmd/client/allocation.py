"""Ranks that are held, and what can be done with them."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path, PurePath
from typing import Any, Literal, overload

from ..jobs import read_journal
from ..options.request import make_request
from ..output.exact import ExactOutput
from ..protocol import messages
from ..protocol.errors import SpmdError
from ..protocol.events import Event
from ..protocol.ranks import Ranks, RankSelection, name_ranks, select_ranks
from ..protocol.snapshots import PrepareResume
from ..protocol.work import Cell
from .cells import debug_attach, running, scripts
from .cells.follower import replay
from .cells.results import CellResult
from .cells.usage import UsageWatch
from .connection.job_link import JobLink
from .connection.requests import HubConnection
from .connection.streams import NodeStreams
from .diagnosis import diff, profile
from .diagnosis.results import Diff, Profile
from .files import fetch, script_sync, sync
from .files.edited_code import EditedCode
from .files.port_forward import Forwards
from .snapshots import keep
from .snapshots.resume import Resume
from .snapshots.setup_recorder import SetupRecorder
from .status import Status, describe_no_limit, heading
from .ui import frontend
from .ui.interrupts import interruptible
from .ui.progress import ProgressLine
from .variables import pull, push
from .variables.direct import DirectConnector
from .variables.steps import transfer

MAX_CELL_CHARS = 4 * 2**20


class Allocation:
    """Made by `allocate()`. As a context manager, it releases the nodes on exit.

    Wherever ranks are chosen, give a number, numbers, or text such as "0-3,6", "all" or "leaders".
    """

    def __init__(self, link: JobLink) -> None:
        self._link = link
        self._node_streams = NodeStreams(link)
        self._connector = DirectConnector(self._node_streams)
        self._edited = EditedCode(self._node_streams)
        self._forwards = Forwards(self._node_streams)
        self._recorder = SetupRecorder(link)

    @property
    def job(self) -> str:
        """SLURM's id for the job. Locally, the process id of the job script."""
        return self._link.job.id

    @property
    def world_size(self) -> int:
        return self._link.world_size

    @overload
    def run(
        self,
        code: str,
        *,
        ranks: RankSelection = ...,
        quiet: bool = ...,
        wait: Literal[True] = ...,
        view: str | int = ...,
        at: str | None = ...,
        setup: bool = ...,
    ) -> CellResult: ...

    @overload
    def run(
        self,
        code: str,
        *,
        ranks: RankSelection = ...,
        quiet: bool = ...,
        wait: bool,
        view: str | int = ...,
        at: str | None = ...,
        setup: bool = ...,
    ) -> CellResult | None: ...

    @interruptible
    def run(
        self,
        code: str,
        *,
        ranks: RankSelection = "all",
        quiet: bool = False,
        wait: bool = True,
        view: str | int = "merged",
        at: str | None = None,
        setup: bool = False,
    ) -> CellResult | None:
        """Run a cell, and show its output as it comes unless `quiet`.

        Raises `CellError` if it fails on any rank, and `CellInterrupted` if it is interrupted.
        Without `wait`, it returns at once, and `follow` gives the result.
        `view` is "merged", "plot", "ranks" for each rank's own text, or the one rank to show.
        With `at`, it also runs on busy ranks: "now" at once, or "step" between two steps.
        With `setup`, the cell builds things, and `resume` runs it again.
        """
        if len(code) > MAX_CELL_CHARS:
            raise SpmdError(
                f"The cell has {len(code):,} characters, and the limit is {MAX_CELL_CHARS:,}. "
                "Put its data in a file that the ranks read."
            )
        chosen, cell = self._select(ranks), self._link.ui.frontend.cell_number()
        apart = self._shown_apart(view, chosen, wait)
        moment = _read_moment(at, wait)
        if setup and (moment or not wait):
            raise SpmdError("A set-up cell runs by itself, to its end. Leave out wait= and at=.")
        self._edited.before_cell(quiet)
        work = Cell(code, self._edited.imported.checksum)
        run = messages.Run(chosen, work, cell, background=not wait, at_once=moment == "now")
        with self._link.connected() as connection, running.earlier_failures(connection):
            if not wait:
                running.begin(connection, run, quiet)
                return None
            shown = self._view(connection, quiet, view, apart)
            if moment == "step":
                return running.visit(connection, run, shown, quiet)
            result = running.finish(connection, run, shown, self._edited.after_cell)
            if setup:
                self._recorder.note_cell(connection, code, chosen)
            return result

    @interruptible
    def run_script(
        self,
        script: str | os.PathLike[str],
        args: Sequence[object] = (),
        *,
        module: bool = False,
        nodes: int | None = None,
        procs: int | None = None,
        env: Mapping[str, str] | None = None,
        cold: bool = False,
        quiet: bool = False,
        wait: bool = True,
        view: str | int = "merged",
    ) -> CellResult | None:
        """Run a file, or with `module` a module, as torchrun would. It ends as `run` does.

        It gets fresh ranks, so the variables stay. `$VAR` and `~` are the rank's, and `$$` is `$`.
        """
        found = scripts.describe(script, args, module)
        asked = make_request({"nodes": nodes, "procs": procs, "env": dict(env or {})})
        nodes = len(self._link.nodes) if nodes is None else asked.nodes
        procs = asked.procs or self._link.procs
        chosen = frozenset(range(min(nodes * procs, self.world_size)))  # the hub refuses more
        apart = self._shown_apart(view, chosen, wait, procs)
        with self._link.connected() as connection, running.earlier_failures(connection):
            scripts.stage(
                connection, messages.StageScript(nodes, procs, cold, dict(asked.env)), quiet
            )
            sent = script_sync.send_code(self._node_streams, found, quiet)
            run = messages.Run(
                chosen, sent, self._link.ui.frontend.cell_number(), background=not wait
            )
            if not wait:
                running.begin(connection, run, quiet)
                return None
            shown = self._view(connection, quiet, view, apart, procs)
            return running.finish(connection, run, shown)

    @interruptible
    def follow(
        self, *, ranks: RankSelection = "all", cell: int | None = None, quiet: bool = False
    ) -> CellResult:
        """Wait for the latest cell, or the one with that number, and end as `run` would have.

        It shows the output of `ranks`. An interrupt ends only the waiting.
        """
        with self._link.connected() as connection:
            shown = self._select(ranks)
            tasks = connection.call(messages.FindCell(cell), messages.CellFound).tasks
            results = [
                running.watch(connection, task, self._view(connection, quiet), shown)
                for task in tasks
            ]
        return results[-1]

    @interruptible
    def is_running(self, cell: int | None = None) -> bool:
        """Whether the latest cell, or the one with that number, has yet to end."""
        with self._link.unless_ended(), self._link.connected() as connection:
            return connection.call(messages.FindCell(cell), messages.CellFound).running
        return False

    @interruptible
    def pull(self, name: str, *, rank: int | None = None) -> Any:
        """A variable's values as a list by rank, or with `rank` that rank's value itself."""
        return self.pull_many([name], rank=rank)[name]

    @interruptible
    def pull_many(self, names: list[str], *, rank: int | None = None) -> dict[str, Any]:
        """Like `pull`, for several variables at once."""
        ranks = self._select("all") if rank is None else self._select_one(rank)
        values = pull.pull(self._connector, list(dict.fromkeys(names)), ranks)
        return values if rank is None else {name: only for name, (only,) in values.items()}

    @interruptible
    def push(self, values: Mapping[str, Any], *, ranks: RankSelection = "all") -> None:
        """Set variables on the ranks, each to a copy of its value. If one fails, none is set."""
        chosen = self._select(ranks)
        push.push(
            self._connector,
            values,
            chosen,
            lambda it: self._recorder.note_push((*values,), chosen, it),
        )

    @interruptible
    def keep(
        self,
        names: Sequence[str],
        *,
        every: str | float | None = None,
        steps: int | None = None,
        dir: str | os.PathLike[str] | None = None,
        ranks: RankSelection = "all",
        quiet: bool = False,
    ) -> None:
        """Take snapshots of these variables between steps, so that `resume` can go on from one.

        `every` is seconds, or a time such as "2m". `dir` is the cluster's, or "none" for no disk.
        """
        chosen = self._recorder.unless_all(self._select(ranks))
        settings = keep.read_settings(names, chosen, every, steps, dir)
        with self._link.connected() as connection, running.earlier_failures(connection):
            has_setup = self._recorder.send_pushes(connection).cells
            text = keep.describe(keep.start(self._link, connection, settings))
        if not quiet:
            print(text if has_setup else f"{text}\n{keep.NO_SETUP}")

    @interruptible
    def snapshot(self) -> str | None:
        """Take one now. Returns its folder on the cluster, unless it is only in memory."""
        with self._link.connected() as connection, running.earlier_failures(connection):
            newest = keep.take_now(self._link, connection).newest
        return (newest and newest.path) or None

    @interruptible
    def stop_keeping(self) -> None:
        """Take no more snapshots, and free their memory. The last one can still be resumed."""
        with self._link.connected() as connection:
            keep.stop(self._link, connection)

    @interruptible
    def resume(
        self,
        *,
        job: int | str | None = None,
        dir: str | os.PathLike[str] | None = None,
        setup: bool = True,
        dry_run: bool = False,
        quiet: bool = False,
    ) -> int:
        """Replace dead ranks, run the set-up again and load the newest snapshot. Returns its step.

        `job` or `dir` choose among snapshots. Without `setup`, the variables are used as they are.
        """
        request = PrepareResume(str(job or "").strip(), os.fspath(dir or ""), dry_run)
        with self._link.connected() as connection, ProgressLine(self._link.ui, quiet) as progress:
            resume = Resume(self._link, connection, self._recorder, request, setup)
            if dry_run:
                progress.result = resume.describe()
            else:
                resume.carry_out(progress)
        return resume.step

    @interruptible
    def diff(
        self,
        names: str | Sequence[str],
        *,
        ref: str | None = None,
        code: str | None = None,
        rtol: float | None = None,
        atol: float | None = None,
        strict: bool = False,
        ranks: RankSelection = "all",
    ) -> Diff:
        """Find what differs between ranks that should hold the same, or from the model `ref`.

        With `code`, run that, and find the first module whose output or gradient is wrong.
        `strict` also reports what DDP allows to differ, such as BatchNorm's statistics.
        """
        reference, chosen = ref or "", self._select(ranks)
        wanted = diff.read_names(names, reference), reference
        tolerance = diff.read_tolerance(rtol, atol, reference)
        with self._link.connected() as connection, running.earlier_failures(connection):
            world = self._select("all")
            comparing = diff.Comparing(connection, world, chosen, *wanted, tolerance, strict)
            if code is None:
                return comparing.now()
            return comparing.during(lambda: self.run(code, ranks=chosen), print)

    @interruptible
    def profile(
        self,
        duration: str | float | None = None,
        *,
        steps: int | None = None,
        trace: str | os.PathLike[str] | None = None,
        code: str | None = None,
        ranks: RankSelection = "all",
    ) -> Profile:
        """Sample the running cell for `duration` (5 s) or `steps`, or else run and sample `code`.

        With `trace`, torch's profiler runs too, and all ranks' events go into that local file.
        """
        extent = profile.read_extent(duration, steps, trace, has_body=code is not None)
        chosen = self._select(ranks)
        body = None if code is None else lambda: self.run(code, ranks=chosen)
        with transfer(self._connector, "profile", ()) as calls:
            return profile.take(calls, chosen, extent, body)

    @interruptible
    def sync(self, folder: str | os.PathLike[str] = ".", *, quiet: bool = False) -> list[str]:
        """Copy a local folder's changed files to the ranks' working folder, and return their names.

        A folder within the current one keeps its path, so `src` becomes `src` there.
        """
        return sync.sync(self._node_streams, os.fspath(folder), quiet)

    @interruptible
    def fetch(
        self,
        path: str | os.PathLike[str],
        dest: str | os.PathLike[str] = ".",
        *,
        rank: int = 0,
        quiet: bool = False,
    ) -> Path:
        """Copy a file, a folder or a pattern's matches from a rank's node, and return where to.

        In `path`, `$VAR` and `~` are the rank's, and `$$` is a `$`.
        """
        remote = path.as_posix() if isinstance(path, PurePath) else os.fspath(path)
        chosen = min(self._select_one(rank))
        return fetch.fetch(self._node_streams, remote, os.fspath(dest), chosen, quiet)

    @interruptible
    def forward(self, port: int, *, rank: int = 0, quiet: bool = False) -> str:
        """Open a port of a rank's node on this machine's loopback, and return its URL."""
        return self._forwards.start(port, min(self._select_one(rank)), quiet)

    @interruptible
    def stop_forwarding(self, port: int | None = None, *, rank: int | None = None) -> list[str]:
        """Close the forwards of that port and that rank's node, or of all. Returns their URLs."""
        node = None if rank is None else min(self._select_one(rank)) // self._link.procs
        return self._forwards.stop(port, node)

    @interruptible
    def debug(self, rank: int | None = None) -> None:
        """Open pdb on a rank: where it has stopped, where it is running, or where it failed.

        With no rank: on one that has stopped, else the first that failed, else one that runs.
        """
        chosen = None if rank is None else min(self._select_one(rank))
        with self._link.connected() as connection:
            debug_attach.debug(connection, chosen)

    @interruptible
    def output(self, *, ranks: RankSelection = "all", cell: int | None = None) -> dict[int, str]:
        """The exact text of each rank so far, in the latest cell or in the one with that number."""
        exact = ExactOutput(self._select(ranks))
        for event in self._events_of(cell):
            exact.apply(event)
        return exact.by_rank()

    @interruptible
    def interrupt(self, *, wait: bool = False, ranks: RankSelection = "all") -> None:
        """Interrupt the cells that these ranks are running. Any thread may call this.

        With `wait`, it waits for the cells to end, and prints how they did.
        """
        with self._link.connected() as connection:
            is_all = len(chosen := self._select(ranks)) == self.world_size
            if is_all and not wait:
                connection.send(messages.Interrupt())
                return
            tasks = connection.call(messages.FindRunning(chosen), messages.CellFound).tasks
            for task in tasks:  # all at once, since one's next step may wait for another
                connection.send(messages.Interrupt(task))
            for task in tasks if wait else ():
                print(running.see_stopped(connection, task, self._view(connection, quiet=False)))
            if wait and not tasks:
                print(f"No cell is running on {'the ranks' if is_all else name_ranks(chosen)}.")

    @interruptible
    def restart(
        self, *, cold: bool = False, nodes: int | None = None, procs: int | None = None
    ) -> None:
        """Fresh ranks, with no variables, on the nodes that are held. `cold` imports torch again.

        `nodes` and `procs` change the world, within what was allocated, until they are given again.
        """
        shape = make_request({"nodes": nodes, "procs": procs})
        self._link.restart(
            messages.Restart(cold, None if nodes is None else shape.nodes, shape.procs)
        )
        self._recorder.forget()

    @interruptible
    def status(self) -> Status:
        return self._status(grouped=False)

    def _status(self, grouped: bool) -> Status:
        """`grouped`, it is only for showing, and its size does not grow with the ranks."""
        self._link.monitor.refresh_state()
        with self._link.connected() as connection:
            report = connection.call(messages.GetStatus(grouped=grouped), messages.StatusReport)
        left, title = self._link.monitor.limit.left, heading(self._link)
        no_limit = describe_no_limit(self._link)
        shown = title, report.stacks, no_limit, report.snapshot, report.groups
        return Status(self.job, left, report.ranks, *shown)

    @interruptible
    def release(self) -> None:
        """Give the nodes back. Doing so again does nothing."""
        self._link.release()
        self._forwards.stop()

    def __enter__(self) -> Allocation:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    def __repr__(self) -> str:
        ended = ", ended" if self._link.ended else ""
        return f"<Allocation: job {self.job}, {name_ranks(range(self.world_size))}{ended}>"

    def _events_of(self, cell: int | None) -> Iterator[Event]:
        self.is_running(cell)  # which finds out whether there is still a hub to ask
        if self._link.ended:
            yield from read_journal.events_of_cell(self._link.job, cell)
            return
        with self._link.connected() as connection:
            for task in connection.call(messages.FindCell(cell), messages.CellFound).tasks:
                yield from replay(connection, task)

    def _view(
        self,
        connection: HubConnection,
        quiet: bool,
        view: str | int = "merged",
        apart: Ranks | None = None,
        procs: int = 0,
    ) -> frontend.View:
        names = [node.name for node in self._link.nodes]
        usage = UsageWatch(connection, self._link.world_size)
        front, plots = self._link.ui.frontend, str(view).strip().lower() == "plot"
        setting = frontend.Setting(
            procs or self._link.procs, names, usage.latest, apart, plots, front.send_to_background
        )
        return frontend.View() if quiet else front.view(setting)

    def _shown_apart(
        self, view: str | int, chosen: Ranks, wait: bool, procs: int = 0
    ) -> Ranks | None:
        word = str(view).strip().lower()
        if word != "merged" and not wait:
            raise SpmdError(
                "view= has nothing to show with wait=false. Leave it out, and follow the cell with "
                "%spmd_output ranks=..."
            )
        if word in ("merged", "plot", "ranks"):
            return chosen if word == "ranks" else None
        if not (word == "leaders" or word.lstrip("[(-")[:1].isdecimal()):
            raise SpmdError(f"view= takes merged, plot, ranks or a rank, not {word[:40]!r}.")
        shown = select_ranks(word, len(chosen), procs) if procs else self._select(word)
        if absent := shown - chosen:
            raise SpmdError(
                f"view= asks for {name_ranks(absent)}, but the cell is for {name_ranks(chosen)}. "
                "Change view= or ranks=."
            )
        return shown

    def _select(self, ranks: RankSelection) -> Ranks:
        return select_ranks(ranks, self.world_size, self._link.procs)

    def _select_one(self, rank: int) -> Ranks:
        if len(ranks := self._select(rank)) > 1:
            raise SpmdError(f"Name one rank here, not {name_ranks(ranks)}.")
        return ranks


def _read_moment(at: str | None, wait: bool) -> str:
    moment = str(at or "").strip().lower()
    if moment not in ("", "now", "step"):
        raise SpmdError(f"at= takes now or step, not {moment[:40]!r}.")
    if moment and not wait:
        raise SpmdError(
            "Code that runs beside a cell cannot run in the background. Leave out wait=."
        )
    return moment
