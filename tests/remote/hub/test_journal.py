import asyncio

from jupyter_spmd.output.transcript import Transcript
from jupyter_spmd.protocol.codec import decode
from jupyter_spmd.protocol.events import Finished, RankState, Started, TaskKind, Text
from jupyter_spmd.remote.hub.journal import Journal
from jupyter_spmd.remote.hub.output_pages import OutputPager
from jupyter_spmd.remote.hub.tasks import TaskRecord

RANK = {"task": 1, "ranks": frozenset({0})}


def record_and_replay(journal):
    async def run():
        feed, task = OutputPager(journal), TaskRecord(1, TaskKind.CELL, 1, frozenset({0}))
        feed.record(Started(TaskKind.CELL, 1, "", **RANK), task)
        for line in range(200):
            feed.record(Text(f"{line}\n", **RANK), task)
            feed.flush()
        task.busy.clear()
        feed.record(Finished(RankState.DONE, **RANK), task)
        journal.close()
        transcript = Transcript()

        def take(page, lines):
            for line in lines.splitlines():
                transcript.apply(decode(line).message)
            return True

        await feed.send(task, 0, take)
        return transcript

    return asyncio.run(run())


def test_events_are_numbered_and_come_back_from_disk(tmp_path):
    journal = Journal(tmp_path / "journal", memory_limit=10_000)
    transcript = record_and_replay(journal)
    assert journal.memory_start > 0
    assert transcript.logs[0].text().split() == list(map(str, range(200)))
    numbers = [decode(line).number for line in (tmp_path / "journal").read_bytes().splitlines()]
    assert numbers == list(range(203))


def test_past_its_limit_text_is_lost_with_a_notice_but_not_how_the_cell_ended(tmp_path):
    transcript = record_and_replay(Journal(tmp_path / "j", file_limit=2_000, memory_limit=2_000))
    assert transcript.states == {0: RankState.DONE}
    assert transcript.logs[0].text().endswith("198\n199")
    assert "Some output was not kept" in transcript.notices[-1]


def test_a_disk_that_fails_stops_nothing(tmp_path):
    journal = Journal(tmp_path / "missing" / "journal")
    assert record_and_replay(journal).logs[0].text().endswith("199")
    assert journal.problem == "No such file or directory"
