"""One line of many ranks."""

import random
import re
from decimal import Decimal

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jupyter_spmd.output.folding import fold
from jupyter_spmd.output.rows import label_of
from jupyter_spmd.output.styling import segments
from jupyter_spmd.output.wording import without_colour


def folded(texts):
    return fold(dict(enumerate(texts)))


@pytest.mark.parametrize(
    ("texts", "expected"),
    [
        (["loss=2.45", "loss=2.31", "loss=10.0"], "loss=2.31…10.0"),
        (["lr 1e-4", "lr 3e-05"], "lr 3e-05…1e-4"),
        (["x=-1.5", "x=2"], "x=-1.5…2"),
        (["1,234 tokens", "987 tokens"], "987…1,234 tokens"),
        (["on cuda:0", "on cuda:3"], "on cuda:0…3"),
        (["[rank0]: ready", "[rank11]: ready"], "[rank0…11]: ready"),
        (["at 10.0.0.7", "at 10.0.0.12"], "at 10.0.0.7…12"),
        (["tensor([3.])", "tensor([4.5])"], "tensor([3.…4.5])"),
        (["at ( 0.10, -0.2)", "at (-0.30,  0.4)"], "at ( -0.30…0.10, -0.2…0.4)"),
        (["[4,128,512]", "[5,128,506]"], "[4…5,128,506…512]"),
        (["(1,234 tokens)", "(987 tokens)"], "(987…1,234 tokens)"),
        (["[0. 0.]", "[7. 7.]"], "[0.…7. 0.…7.]"),
        (["   a    b", "   a     b"], "   a    b"),
        (["00:00:01 a", "23:59:59 a"], "23:59:59…00:00:01 a"),
        (["tps:    987 ", "tps: 12,003 "], "tps:    987…12,003 "),
        (["<Net at 0x7fa0>", "<Net at 0x7f9c>"], "<Net at 0x7f9c…0x7fa0>"),
        (["\x1b[32mloss: 2.1\x1b[0m", "\x1b[32mloss: 2.2\x1b[0m"], "\x1b[32mloss: 2.1…2.2\x1b[0m"),
        (["2026-03-01 07:35:31,288 a", "2026-03-01 07:35:31,472 a"], "2026-03-01 07:35:31,··· a"),
        (["2026-03-01T07:35:31.9Z", "2026-03-01T07:35:33.1Z"], "2026-03-01T07:35:31…33Z"),
        (["2026-03-01 07:35:59 a", "2026-03-01 07:36:01 a"], "2026-03-01 07:35:59…07:36:01 a"),
        (
            ["2026-03-02 00:00:00 a", "2026-03-01 23:59:59 a"],
            "2026-03-01 23:59:59…2026-03-02 00:00:00 a",
        ),
        (
            ["W0301 07:35:31.288000 41 a:9]", "W0301 07:35:31.472000 42 a:9]"],
            "W0301 07:35:31.······ 41…42 a:9]",
        ),
        (["07:35:31.288: a", "07:35:31.272: a"], "07:35:31.2··: a"),
        (["took 0:00:01.25", "took 0:00:01.75"], "took 0:00:01.25…0:00:01.75"),
        (
            [" 50%|██  | 2/4 [00:09<00:09, 1it/s]", "100%|████| 4/4 [00:11<00:00, 2it/s]"],
            " 50…100%|██▒▒| 2…4/4 [00:09…00:11<00:00…00:09, 1…2it/s]",
        ),
    ],
)
def test_ranges(texts, expected):
    assert [row.text for row in folded(texts)] == [expected]


@pytest.mark.parametrize(
    "texts",
    [
        ["loss 1", "loss nan", "loss inf", "loss -inf"],
        ["\x1b[31mx", "\x1b[32mx"],
        ["at 12:30:00", "at 12"],
        ["a", " a"],
        ["[1, 2]", "[1, 2, 3]"],
    ],
)
def test_what_no_range_can_cover(texts):
    assert [row.text for row in folded(texts)] == texts


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ("2.31 2.45 9.7 2.4", ["[0-1,3] x 2.31…2.45", "[2] x 9.7"]),
        ("0.0 2.31 2.35 2.45 2.4 2.4 2.3 91.0", ["[1-6] x 2.3…2.45", "[0] x 0.0", "[7] x 91.0"]),
        ("1.01s 1.00s 1.02s 1.01s 1.00s 1.01s 1.52s 1.0s", ["[0-5,7] x 1.0…1.02s", "[6] x 1.52s"]),
        ("16 16 15 16", ["[0-1,3] x 16", "[2] x 15"]),
        ("nan 1 2 3", ["[1-3] x 1…3", "[0] x nan"]),
        ("12ms 12ms 13ms 12ms", ["[0-3] x 12…13ms"]),
        ("0.001 0.001 0.002 0.001", ["[0-3] x 0.001…0.002"]),
        ("100.1 100.1 100.1 103.0", ["[0-3] x 100.1…103.0"]),
        ("1 2 4 8 16 32 64 128", ["[0-7] x 1…128"]),
        ("pid=41 pid=42 pid=43 pid=90210", ["[0-3] x pid=41…90210"]),
        ("node1 node1 node1 node977", ["[0-3] x node1…977"]),
        ("9.1it/s] 9.2it/s] 9.3it/s] 90.0it/s]", ["[0-3] x 9.1…90.0it/s]"]),
        ("12.3456 12.3456 12.3457 12.3456", ["[0-1,3] x 12.3456", "[2] x 12.3457"]),
        ("(32)(32) (31)(31) (32)(32) (32)(32)", ["[0,2-3] x (32)(32)", "[1] x (31)(31)"]),
        ("s/GPU:400 s/GPU:70 s/GPU:402 s/GPU:401", ["[0,2-3] x s/GPU:400…402", "[1] x s/GPU:70"]),
        ("1e999 1 2 3", ["[0-3] x 1…1e999"]),
    ],
)
def test_far_ranks_stand_out(values, expected):
    rows = folded([f"x {value}" for value in values.split()])
    assert list(map(str, rows)) == expected
    assert [row.odd for row in rows] == [False] + [True] * (len(rows) - 1)


def test_a_bar_stands_out_if_it_is_behind_and_not_if_it_is_ahead():
    def bars(*counts):
        return folded([f"{n:3}%|{'#' * (n // 10):10}| {n}/100" for n in counts])

    assert [row.odd for row in bars(90, 91, 10, 90)] == [False, True]
    assert [row.odd for row in bars(10, 11, 100, 10)] == [False]


@pytest.mark.parametrize("size", [4, 8, 64, 512])
def test_plain_noise_seldom_stands_out(size):
    noise = random.Random(size)
    lines = [
        [" ".join(f"{noise.gauss(0, 1):.4f}" for _ in range(5)) for _ in range(size)]
        for _ in range(100)
    ]
    assert sum(len(folded(texts)) > 1 for texts in lines) <= 3


@pytest.mark.parametrize(
    ("text", "marked"),
    [
        ("loss=nan", ["nan"]),
        ("tensor([-inf, NaN])", ["-inf", "NaN"]),
        ("\x1b[32mnan\x1b[0m", ["nan"]),
        ("INFO info nano banana math.inf number of nan iterations /data/nan/", []),
    ],
)
def test_a_nan_stands_out_on_all_ranks_too(text, marked):
    (row,) = folded([text, text])
    assert row.odd == bool(marked)
    assert [piece for piece, style in segments(row.marked) if "bold" in style] == marked


numbers = st.one_of(
    st.integers(-(10**20), 10**20).map(str),
    st.integers(0, 10**9).map("{:,}".format),
    st.floats().map(repr),
    st.floats(-100, 100).map("{:8.3f}".format),
    st.floats().map("{:.2e}".format),
)


@given(st.lists(st.tuples(numbers, numbers), min_size=1, max_size=24))
def test_each_rank_is_in_one_row_and_each_value_in_its_range(values):
    rows = folded([f"a={a} b={b}" for a, b in values])
    assert sorted(rank for row in rows for rank in row.ranks) == list(range(len(values)))
    for row in rows:
        for column, shown in enumerate(re.fullmatch("a=(.*) b=(.*)", row.text).groups()):
            ends = [Decimal(end.replace(",", "")) for end in shown.split("…")]
            own = [Decimal(values[rank][column].replace(",", "")) for rank in row.ranks]
            if all(value.is_finite() for value in own):
                assert (ends[0], ends[-1]) == (min(own), max(own))
            else:
                assert row.odd
                assert set(map(str, own)) == set(map(str, ends))


@given(st.lists(st.text("0123456789 .,:-+exnaf%|[<\x1bm#", max_size=14), min_size=1, max_size=8))
def test_any_text_folds(texts):
    rows = folded(texts)
    assert sorted(rank for row in rows for rank in row.ranks) == list(range(len(texts)))
    for row in rows:
        assert row.variants or row.text.replace(" ", "") == texts[min(row.ranks)].replace(" ", "")


def test_a_row_of_many_ranks_keeps_the_exact_lines_at_its_ends():
    (row,) = folded([f"loss {2 + (rank * 37 + 5) % 100 / 100:.2f}" for rank in range(100)])
    assert {("[35]", "loss 2.00"), ("[62]", "loss 2.99")} <= set(row.variants)
    assert len(row.variants) == 16


@pytest.mark.parametrize(
    ("ranks", "label"),
    [
        ({0, 1, 2, 6}, "[0-2,6]"),
        (range(0, 512, 8), "[0,8,…,504]"),
        (set(range(512)) - {17, 100, 301, 444}, "[0-511 but 17,100,301,444]"),
        ({n * n for n in range(64)}, "[0-1,4,9,16,25,36,49,64,… (64 ranks)]"),
    ],
)
def test_labels_stay_short(ranks, label):
    assert label_of(frozenset(ranks)) == label


@given(st.lists(st.sampled_from([*"ab;m[", "\x1b[", "38;5;", "48;2;", "1", "31", "255", "0"])))
def test_colours_leave_the_text_and_give_only_our_own_styles(pieces):
    found = segments(text := "".join(pieces))
    assert "".join(piece for piece, _ in found) == without_colour(text)
    assert all(re.fullmatch(r"[-a-z0-9:;#(),.]*", style) for _, style in found)


def test_colours():
    assert segments("a\x1b[1;31mb\x1b[22mc\x1b[38;5;28md\x1b[0me") == [
        ("a", ""),
        ("b", "font-weight:bold;color:#e5534b"),
        ("c", "color:#e5534b"),
        ("d", "color:#2da44e"),
        ("e", ""),
    ]
