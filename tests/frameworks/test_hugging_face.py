"""Ranks that train alone also end with a falling loss, so these look at what was shared."""

import re

import pytest

from .conftest import needs

MODEL = """
    %%spmd
    import transformers
    from transformers import AutoModelForCausalLM, AutoTokenizer

    transformers.logging.disable_progress_bar()
    tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    texts = [f"Rank {word} is ready" for word in ("zero", "one", "two", "three")]
    rows = [{"input_ids": ids, "labels": ids} for ids in tokenizer(texts).input_ids]

    def load():
        model = AutoModelForCausalLM.from_pretrained(
            "distilbert/distilgpt2", attn_pdrop=0, embd_pdrop=0, resid_pdrop=0
        )
        model.loss_type = "ForCausalLM"  # or Trainer would divide by one token too many a row
        model.requires_grad_(False).transformer.ln_f.requires_grad_(True)
        return model

    def after_one_step_on_all_rows():
        model, ids = load(), torch.tensor([row["input_ids"] for row in rows])
        model(ids, labels=ids).loss.backward()
        weight = model.transformer.ln_f.weight
        return (weight - weight.grad).detach()

    expected = after_one_step_on_all_rows()

    def is_as_expected(model):
        return torch.allclose(model.transformer.ln_f.weight, expected, atol=1e-4)
"""


@pytest.fixture(scope="module")
def loaded(_fresh_ranks):
    needs("transformers", "accelerate")
    _fresh_ranks.run("%spmd import torch")
    _fresh_ranks.run(MODEL)
    assert _fresh_ranks.by_rank("is_as_expected(load())") == [False, False]
    return _fresh_ranks


def test_trainer_splits_the_batch_and_averages_the_gradients(loaded, tmp_path):
    for _ in range(2):  # as when the cell is run again
        loaded.run(f"""
            %%spmd
            settings = transformers.TrainingArguments(
                "{tmp_path}", max_steps=1, per_device_train_batch_size=2, optim="sgd",
                learning_rate=1, max_grad_norm=0, report_to="none", save_strategy="no",
            )
            trainer = transformers.Trainer(model := load(), settings, train_dataset=rows)
            trainer.train()
        """)
        seen = loaded.by_rank("settings.world_size, type(trainer.model_wrapped).__name__")
        assert seen == [(2, "DistributedDataParallel")] * 2
        assert loaded.by_rank("is_as_expected(model)") == [True, True]


def test_a_running_trainer_is_paused_and_stopped_between_steps(loaded, tmp_path):
    loaded.run(f"""
        %%spmd
        settings = transformers.TrainingArguments(
            "{tmp_path}", max_steps=10**6, per_device_train_batch_size=1, disable_tqdm=True,
            gradient_accumulation_steps=2, report_to="none", save_strategy="no",
        )
        trainer = transformers.Trainer(load(), settings, train_dataset=rows * 3)
    """)
    loaded.run("%spmd wait=false trainer.train()")
    counts = "trainer.state.global_step, trainer.lr_scheduler.last_epoch"
    said = loaded.run(f"%spmd at=step {counts}").text
    assert re.fullmatch(r"\[0-1\] \((\d+), \1\)\nRan after step \1 on ranks 0-1\.", said)
    loaded.run("%spmd_interrupt")
    ((steps, schedules),) = set(loaded.by_rank(counts))
    assert steps == schedules


def test_accelerate_does_so_too_and_goes_on_after_a_fault(loaded):
    loaded.run("""
        %%spmd
        from accelerate import Accelerator

        accelerator, model = Accelerator(), load()
        loader = torch.utils.data.DataLoader(rows, 2, collate_fn=transformers.default_data_collator)
        wrapped, optimizer, loader = accelerator.prepare(
            model, torch.optim.SGD(model.parameters(), lr=1), loader
        )

        def train(failing=None):
            for batch in loader:
                optimizer.zero_grad()
                loss = wrapped(**batch).loss
                assert rank != failing
                accelerator.backward(loss)
                optimizer.step()
            return len(accelerator.gather(batch["labels"]).unique(dim=0))
    """)
    seen = loaded.by_rank("accelerator.num_processes, type(wrapped).__name__, len(loader)")
    assert seen == [(2, "DistributedDataParallel", 1)] * 2
    assert "failed on rank 1: AssertionError" in loaded.fail("%spmd train(failing=1)").error
    assert loaded.by_rank("train(), is_as_expected(model)") == [(4, True)] * 2


def test_a_function_that_ends_training_can_be_called_again(loaded):
    loaded.run("""
        %%spmd
        from accelerate import Accelerator
        def main():
            accelerator = Accelerator()
            total = int(accelerator.reduce(torch.ones(())))
            accelerator.end_training()
            return total
    """)
    assert loaded.by_rank("main(), main()") == [(2, 2)] * 2
