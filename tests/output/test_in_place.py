"""Displays that update, prints beside a bar, and lines whose ranges would mislead."""

from jupyter_spmd.protocol.events import Cleared, Display

from .transcripts import finish, lines_of, merged, steps, transcript_of, write


def draw(transcript, rank, name, time=0.0, **options):
    data = {"text/plain": name, "image/png": name}
    transcript.apply(Display(data, {}, time=time, ranks=frozenset({rank}), **options))


def board_of(transcript):
    return list(map(str, transcript.rows_in_place()))


def test_redrawn_plots_keep_the_order_of_ranks_and_never_go_missing():
    transcript = transcript_of(3)
    for turn, order in enumerate([(2, 0, 1), (1, 2, 0)]):
        for at, rank in enumerate(order):
            transcript.apply(Cleared(True, ranks=frozenset({rank})))
            write(transcript, rank, f"step {turn}\n")
            assert len(board_of(transcript)) == (3 if turn else at)
            draw(transcript, rank, f"plot {turn} of {rank}", time=10 * turn + at)
        expected = [f"[{rank}] plot {turn} of {rank}" for rank in range(3)]
        assert board_of(transcript) == expected
        assert lines_of(transcript) == [f"[0-2] step {turn}", *expected]
    transcript.apply(Cleared(False, ranks=frozenset(range(3))))
    assert board_of(transcript) == []


def test_an_updated_display_outlasts_any_log():
    transcript = transcript_of(2)
    for turn in range(30):
        for rank in range(2):
            write(transcript, rank, steps(range(1000 * turn, 1000 * turn + 1000)))
            if turn >= 10:
                draw(transcript, rank, f"plot {turn}", display_id=f"of {rank}", update=turn > 10)
        transcript.rows(last=300)
    assert board_of(transcript) == ["[0-1] plot 29"]
    assert "[0-1] plot 29" in lines_of(finish(transcript))


def test_a_print_in_a_tqdm_loop_gives_clean_lines_and_one_bar():
    def bar(n, rate):
        return f"\r{n * 50:3}%|{'█' * n:2}| {n}/2 [00:0{n}<00:01, {rate}it/s]  "

    texts = [
        f"{bar(0, '?')}step 0\nmore\n{bar(1, rate)}step 1\n{bar(2, rate)}\n"
        for rate in ("9.50", "9.75")
    ]
    assert [line.rstrip() for line in merged(texts)] == [
        *("[0-1] step 0", "[0-1] more", "[0-1] step 1"),
        "[0-1] 100%|██| 2/2 [00:02<00:01, 9.50…9.75it/s]",
    ]


def test_a_table_keeps_its_columns():
    texts = [f"      a     b\n0  0.{n}1  1.{n}1\n1  0.{n}2  1.{n}2\n" for n in (3, 4)]
    assert merged(texts) == [
        "[0-1]       a     b",
        "[0-1] 0  0.31  1.31  (rank 0's)",
        "[0-1] 1  0.32  1.32  (rank 0's)",
    ]


def test_a_tensor_is_one_that_some_rank_has():
    texts = [f"tensor([0.{n}, 0.{9 - n}])\n" for n in range(1, 9)]
    assert merged(texts[:2]) == ["[0] tensor([0.1, 0.8])", "[1] tensor([0.2, 0.7])"]
    assert merged(texts) == ["[0-7] tensor([0.1, 0.8])  (rank 0's)"]
    assert merged(["tensor([0.1])\n", "tensor([0.2])\n"]) == ["[0-1] tensor([0.1…0.2])"]
