"""Curves from the lines that users already print, and where a NaN began."""

import math
import random

import pytest
from hypothesis import given, settings, strategies

from jupyter_spmd.output.curves import MOST_CHARTS

from .transcripts import fail, finish, printed, steps, transcript_of, write

BAR = "\rEpoch 1:  {0}0%|██▍  | {0}/10 [00:0{0}<00:07,  9.52it/s, loss=0.{0}, v_num=0]"


def charts_of(transcript):
    return {chart.name: chart for chart in finish(transcript).curves.charts()}


def origins_of(transcript):
    return [text for _, text in transcript.origins()]


@pytest.mark.parametrize(
    ("form", "axis", "names"),
    [
        ("step {0} loss=0.{0} lr=3e-4\n", "step", ["loss", "lr"]),
        ("step {0:3}  loss 0.{0}  grad norm 1.5\r\n", "step", ["loss", "grad norm"]),
        ("iter {0}: loss 0.{0}, time 30.25ms, mfu 12.5%\n", "iteration", ["loss", "time", "mfu"]),
        ("step {0}: train loss 0.{0}, val loss 4.3\n", "step", ["train loss", "val loss"]),
        ("Epoch [1/5], Step [{0}/100], Loss: 0.{0}\n", "step", ["Loss"]),
        ("[eval] rank 2 epoch={0} top1=0.{0} top5=0.9\n", "epoch", ["eval top1", "eval top5"]),
        (
            "{{'loss': '0.{0}', 'learning_rate': 5e-05, 'epoch': {0}.5}}\n",
            "epoch",
            ["loss", "learning_rate"],
        ),
        (
            "step={0} loss=tensor(0.{0}, device='cuda:0', grad_fn=<MseLossBackward0>)\n",
            "step",
            ["loss"],
        ),
        (
            "07:35:3{0},271 - INFO - \x1b[31mstep: {0}  \x1b[32mloss:  0.{0}  tps: 1,234\n",
            "step",
            ["loss", "tps"],
        ),
        (
            " iteration  {0}/ 100 | lm loss: {0}.0E-01 | number of nan iterations: 0 |\n",
            "iteration",
            ["lm loss"],
        ),
        (BAR, "step", ["loss"]),
    ],
)
def test_lines_as_people_print_them(form, axis, names):
    transcript = printed(["".join(map(form.format, range(1, 6)))])
    charts = charts_of(transcript)
    assert list(charts)[: len(names)] == names
    assert (charts[names[0]].axis, origins_of(transcript)) == (axis, [])
    assert charts[names[0]].band.middle == [0.1, 0.2, 0.3, 0.4, 0.5]


@pytest.mark.parametrize(
    "form",
    ["loading shard {}", "step {} done", "at 10.0.0.{}:80", "torch 2.{}.1 pid=4{}", "best=inf"],
)
def test_other_lines_make_no_chart(form):
    transcript = printed(["".join(form.format(n, n) + "\n" for n in range(20))])
    assert (charts_of(transcript), origins_of(transcript)) == ({}, [])


def test_lines_with_no_step_are_counted():
    (chart,) = charts_of(printed([steps(range(10), "loss {}.5")])).values()
    assert (chart.axis, chart.band.steps) == ("print", list(range(1, 11)))


def test_steps_that_begin_again_run_on():
    text = "".join(steps(range(3), f"epoch {n} step {{}} loss=1.5") for n in range(3))
    assert charts_of(printed([text]))["loss"].band.steps == list(range(9))


def test_the_ranks_are_a_band_and_an_odd_one_has_its_own_line():
    noise = random.Random(0)

    def loss(rank, step):
        return 9 if (rank, step) == (5, 70) else noise.uniform(1.9, 2.1)

    texts = ["".join(f"step {n} loss={loss(r, n):.3f}\n" for n in range(200)) for r in range(8)]
    band = charts_of(printed(texts))["loss"].band
    assert (list(band.odd), band.odd[5][70]) == ([5], 9)
    assert all(1.9 <= a <= b <= c <= 2.1 for a, b, c in zip(*band[1:4], strict=True))
    assert charts_of(printed(texts[:4]))["loss"].band.odd == {}


def test_a_million_steps_keep_their_spikes_in_a_few_points():
    transcript, spikes = transcript_of(1), {123_456: 70.0, 900_001: -3.0}
    for start in range(0, 10**6, 10**4):
        lines = (f"step {n} loss={spikes.get(n, 1.5)}\n" for n in range(start, start + 10**4))
        transcript.curves.write(frozenset({0}), "".join(lines))
    band = charts_of(transcript)["loss"].band
    assert (len(band.steps) <= 256, band.steps[-1]) == (True, 999_999)
    assert (max(band.high), min(band.low), set(band.middle)) == (70, -3, {1.5})


def test_settings_do_not_crowd_out_the_loss_nor_values_the_widget():
    settings_once = "".join(f"option{n}=0.5\n" for n in range(2000))
    many = " ".join(f"layer{n}=0.5" for n in range(40))
    charts = charts_of(printed([settings_once + steps(range(5), f"step {{}} loss=1.5 {many}")]))
    assert (next(iter(charts)), len(charts)) == ("loss", MOST_CHARTS)


def spreading(rank):
    for step in range(200):
        loss = math.nan if step > 60 or (rank, step) == (2, 60) else 1 + rank / 10
        yield f"step {step} norm={math.nan if step >= 60 else 0.5} loss={loss}\n"


@settings(max_examples=20, derandomize=True, deadline=None)
@given(strategies.permutations(range(4)), strategies.integers(1, 300))
def test_the_first_nan_is_the_same_however_the_text_arrives(order, piece):
    transcript = transcript_of(4)
    for rank in order:
        text = "".join(spreading(rank))
        for start in range(0, len(text), piece):
            write(transcript, rank, text[start : start + piece])
    assert origins_of(transcript) == ["First NaN: rank 2, step 60 (loss)"]
    assert charts_of(transcript)["loss"].origin.at == 60


def test_an_infinity_before_the_nan_and_a_failure_after_it():
    texts = [steps(range(9), "epoch 3 step {} loss=1.5")] * 2
    transcript = printed(texts)
    write(transcript, 1, "epoch 3 step 9 loss=inf\nepoch 3 step 10 loss is nan\n")
    write(transcript, 0, "epoch 3 step 10 loss=NaN\nepoch 3 step 11 loss=inf\n")
    fail(transcript, 1, "ValueError")
    assert origins_of(transcript) == [
        "First infinity: rank 1, epoch 3, step 9 (loss)",
        "First NaN: ranks 0-1, epoch 3, step 10 (loss)",
        "First failure: rank 1, after it printed epoch 3, step 10",
    ]
