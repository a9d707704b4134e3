"""Copying a local folder's changed files to the ranks' working folder."""

from __future__ import annotations

import contextlib
import secrets
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ...output.wording import count, precise_size
from ...protocol.errors import Interrupted, SpmdError
from ...protocol.streams import SyncFolder
from ...transfer import atomic_files
from ...transfer.file_copy import (
    Conversation,
    Entry,
    EntryKind,
    FileListing,
    FilesWanted,
    SyncChanges,
    SyncStep,
    SyncTarget,
    why,
)
from ..connection.streams import NodeStreams
from ..ui.progress import ProgressLine, some
from .fetch import local_path
from .fetched_index import Fetched
from .selection import Project


@dataclass(frozen=True)
class Node:
    name: str
    talk: Conversation
    target: SyncTarget


def sync(node_streams: NodeStreams, folder: str, quiet: bool) -> list[str]:
    source, here = local_path(folder).resolve(), Path.cwd().resolve()
    if not source.is_dir():
        found = "is not a folder. Name the folder it is in" if source.exists() else "does not exist"
        raise SpmdError(f"{source} {found}.")
    with ProgressLine(node_streams.link.ui, quiet) as progress:
        try:
            request = SyncFolder(node=0, folder=_place_of(folder, source, here), token="")
            with meeting(node_streams, source, request, progress) as nodes:
                return Sync(node_streams, source, nodes, progress).run()
        except KeyboardInterrupt:
            raise Interrupted(
                "Each file is whole, but some may be old. %spmd_sync again copies the rest."
            ) from None


def _place_of(folder: str, source: Path, here: Path) -> str:
    """Where it goes within the working folder, which stands for the notebook's own."""
    if here.is_relative_to(source):
        return "."
    typed = local_path(folder)  # a link keeps its own name
    for path in (typed, source):
        if path.is_relative_to(here) and ".." not in path.parts:
            return path.relative_to(here).as_posix()
    return source.name


@contextlib.contextmanager
def meeting(
    node_streams: NodeStreams, source: Path, request: SyncFolder, progress: ProgressLine
) -> Iterator[list[Node]]:
    """Find out which machines have the same folder. Neither its path nor its device would say."""
    with node_streams.connected() as dispatcher, contextlib.ExitStack() as streams:
        token, talks = secrets.token_hex(8), []
        with atomic_files.marker(source / atomic_files.marker_name(token)):
            for number, node in enumerate(node_streams.link.nodes):
                opening = dispatcher.open(replace(request, node=number, token=token))
                talk = Conversation(streams.enter_context(opening), progress.advance)
                talks.append((node.name, talk))
            for _, talk in talks:
                talk.hear(SyncStep)
            for _, talk in talks:
                talk.say(SyncStep())
            nodes = [Node(name, talk, talk.hear(SyncTarget)) for name, talk in talks]
        node_streams.places.pop(source, None)
        node_streams.places[source] = request.folder
        yield nodes


class Sync:
    """One sync to all nodes. The user's thread calls it."""

    def __init__(
        self, node_streams: NodeStreams, source: Path, nodes: list[Node], progress: ProgressLine
    ) -> None:
        self._source, self._nodes, self._progress = source, nodes, progress
        self._synced, self._stamps = node_streams.synced, dict[Path, str]()
        here = Path.cwd().resolve()
        # Ranks that work in this very folder, or beside the notebook within it, have it already.
        own = {".", here.relative_to(source).as_posix() if here.is_relative_to(source) else "."}
        self._writers = {
            number: node
            for number, node in enumerate(nodes)
            if node.target.writer == number and node.target.within_source not in own
        }
        inner = filter(None, (node.target.within_source for node in self._writers.values()))
        state_dir = Path(node_streams.link.job.site.state_dir).resolve()
        self._excluded = {state_dir, *(source / path for path in inner)}

    def run(self) -> list[str]:
        if not self._writers:
            self._finish({})
            self._progress.result = (
                f"Nothing to copy: {self._source} is the ranks' own folder too, "
                "so they see each edit as you save it."
            )
            return []
        project = Project(self._source, self._excluded)
        entries = tuple(self._with_digests(project))
        copied, kept, notes = self._copy(project, entries)
        self._progress.result = "\n".join([*self._report(project, entries, copied, kept), *notes])
        return sorted(copied)

    def _copy(
        self, project: Project, entries: tuple[Entry, ...]
    ) -> tuple[dict[str, int], list[str], list[str]]:
        """Returns the sizes of the files that were copied, those that yielded, and some notes."""
        for node in self._writers.values():
            node.talk.say(FileListing(entries))
        answers = {number: node.talk.hear(FilesWanted) for number, node in self._writers.items()}
        wanted = {n: [entries[index] for index in answer.indexes] for n, answer in answers.items()}
        self._send(wanted)
        notes = []
        if backups := [ending for ending in self._finish(wanted) if ending.replaced]:
            names = sorted({name for ending in backups for name in ending.replaced})
            folders = some([ending.kept_in for ending in backups])
            notes.append(f"What was there before is kept in {folders}: {some(names)}")
        if project.left_out:
            notes.append(f"Left out: {some(sorted(project.left_out))}")
        kept = sorted({path for answer in answers.values() for path in answer.kept})
        self._synced |= self._stamps
        for path in kept:
            self._synced.pop(self._source / path, None)
        return _files_among([entry for each in wanted.values() for entry in each]), kept, notes

    def _with_digests(self, project: Project) -> Iterator[Entry]:
        fetched = Fetched()
        for number, (entry, status) in enumerate(sorted(project.found, key=lambda f: f[0].path)):
            if entry.kind is not EntryKind.FILE:
                yield entry
                continue
            self._progress.say(f"Looking for changes: {number:,} of {len(project.found):,} files")
            path = self._source / entry.path
            try:
                version = atomic_files.digest(str(path), status)
            except OSError as error:
                project.left_out.append(f"{entry.path} ({why(error)})")
                continue
            self._stamps[path] = atomic_files.stamp(status)
            yield replace(entry, version=version, yields=bool(fetched.original_of(path, status)))

    def _send(self, wanted: dict[int, list[Entry]]) -> None:
        total = sum(entry.size for entries in wanted.values() for entry in entries)
        self._progress.begin("Copying", total)
        for number, entries in wanted.items():
            talk = self._writers[number].talk
            for entry in entries:
                path = self._source / entry.path
                try:
                    problem = talk.add_file(path) if entry.kind is EntryKind.FILE else ""
                except OSError as error:
                    problem = why(error)
                if problem:
                    raise SpmdError(f"{path} cannot be read ({problem}). Run %spmd_sync again.")
            talk.flush()

    def _finish(self, wanted: dict[int, list[Entry]]) -> list[SyncStep]:
        """Returns the writers' last words."""
        endings = [node.talk.hear(SyncStep) for node in self._writers.values()]
        others = [node for number, node in enumerate(self._nodes) if number not in self._writers]
        for node in others:
            node.talk.say(SyncChanges(tuple(e.path for e in wanted.get(node.target.writer, ()))))
        for node in others:
            node.talk.hear(SyncStep)
        return endings

    def _report(
        self, project: Project, entries: Sequence[Entry], copied: dict[str, int], kept: list[str]
    ) -> Iterator[str]:
        writers = list(self._writers.values())
        target = writers[0].target
        hosts = [node.name for node in self._nodes if node.target.writer in self._writers]
        where = f"{target.path} on {some(list(dict.fromkeys(hosts)))}"
        if len(hosts) > 1:
            where += f" ({'shared' if len(writers) == 1 else f'{len(writers)} separate folders'})"
        if copied:
            amount = f"{count(len(copied), 'file')} ({precise_size(sum(copied.values()))})"
            yield f"Copied {amount} to {where}: {some(sorted(copied))}"
            if target.is_home:
                yield "The ranks work in your home folder. For another, pass cwd= to %allocate."
        elif files := _files_among(entries):
            yield f"Nothing to copy: {where} is up to date, with {count(len(files), 'file')}."
        else:
            reason = " that .gitignore does not exclude" if project.ignored else ""
            yield f"Nothing to copy: {self._source} has no files{reason}."
        if kept:
            yield f"Kept as they are there, having changed since you fetched them: {some(kept)}"


def _files_among(entries: Sequence[Entry]) -> dict[str, int]:
    return {entry.path: entry.size for entry in entries if entry.kind is not EntryKind.FOLDER}
