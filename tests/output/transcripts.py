"""Transcripts made from events, with no ranks behind them."""

from jupyter_spmd.output.transcript import Transcript
from jupyter_spmd.protocol.events import Failure, Finished, RankState, Started, TaskKind, Text


def transcript_of(size):
    transcript = Transcript()
    transcript.apply(Started(TaskKind.CELL, 1, "", ranks=frozenset(range(size))))
    return transcript


def write(transcript, rank, text, time=0.0):
    transcript.apply(Text(text, time, ranks=frozenset({rank})))


def fail(transcript, rank, summary, traceback="", state=RankState.FAILED, line=1):
    failure = Failure(summary, traceback, (line,), time=rank, where=f"at cell 1, line {line}")
    transcript.apply(Finished(state, failure, ranks=frozenset({rank})))


def finish(transcript):
    transcript.apply(Finished(RankState.DONE, ranks=transcript.busy))
    return transcript


def printed(texts):
    transcript = transcript_of(len(texts))
    for rank, text in enumerate(texts):
        write(transcript, rank, text)
    return transcript


def lines_of(transcript):
    return list(map(str, transcript.rows()))


def merged(texts):
    return lines_of(finish(printed(texts)))


def log(*lines):
    return "".join(f"{line}\n" for line in lines)


def steps(numbers, form="step {}"):
    return log(*map(form.format, numbers))
