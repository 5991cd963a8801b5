"""The transformers Trainer gives the same weights and logs with and without `wrap`."""

import pytest
import torch
import torch.nn.functional as F

import wholebatch as wb
from support import assert_same, requests_to_compile, snapshot

transformers = pytest.importorskip("transformers")
from hosts import collate, hf_outcome, hf_trainer  # noqa: E402

MIB = 1 << 20
#: Later releases have renamed it.
CHECKPOINTING = (
    "activation_checkpointing"
    if hasattr(transformers.TrainingArguments, "activation_checkpointing")
    else "gradient_checkpointing"
)


def assert_same_run(build, run=lambda trainer: trainer.train(), tolerance=None, **options):
    """Runs a new trainer with and without the adapter, and returns the wrapped one."""
    outcomes = []
    for is_wrapped in (False, True):
        trainer = build()
        if is_wrapped:
            options = {"micro_batch": 5, "strict": True} | options
            assert wb.transformers.wrap(trainer, **options) is trainer
        run(trainer)
        outcomes.append(hf_outcome(trainer))
    plain, wrapped = outcomes
    assert_same(snapshot(weights=wrapped["weights"]), snapshot(weights=plain["weights"]), tolerance)
    assert wrapped["logs"] == [pytest.approx(entry, 1e-5) for entry in plain["logs"]]  # float32
    assert any(sweep.micro_batch < sweep.rows for sweep in trainer.report.sweeps)
    return trainer


@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"max_grad_norm": 0.1, "warmup_steps": 1, "eval_strategy": "epoch"},
        {"per_device_train_batch_size": 16, "label_smoothing_factor": 0.1},
        {CHECKPOINTING: True},
    ],
)
def test_padded_sentences_give_the_full_batch_weights_and_logs(tmp_path, arguments):
    trainer = assert_same_run(lambda: hf_trainer(tmp_path, **arguments))
    assert trainer.state.global_step == 4
    assert trainer.report.recompute_ratio < 1.1


@pytest.mark.parametrize("is_asked", [False, True])
def test_torch_compile_turns_compile_on(tmp_path, is_asked):
    trainer = hf_trainer(tmp_path, torch_compile=is_asked)
    with requests_to_compile() as request:
        wb.transformers.wrap(trainer, micro_batch=5).train()
    assert request.called == is_asked


def test_the_models_own_loss_agrees_to_float32_in_which_it_is_computed(tmp_path):
    def build():
        trainer = hf_trainer(tmp_path)
        trainer.model.loss_function = transformers.loss.loss_utils.ForCausalLMLoss
        return trainer

    assert_same_run(build, tolerance=1e-6)


def test_a_subclass_may_have_a_contrastive_loss_and_an_input_with_no_batch(tmp_path):
    class Contrastive(transformers.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            states = model.transformer(inputs["input_ids"]).last_hidden_state * inputs["scales"]
            scores = states[:, 0] @ states[:, 1].T
            return F.cross_entropy(scores, torch.arange(len(scores)))

    def collator(examples):
        return collate(examples) | {"scales": torch.linspace(0, 1, 8)}

    assert_same_run(
        lambda: hf_trainer(tmp_path, Contrastive, collator=collator), in_dims={"scales": None}
    )


def test_a_step_stays_inside_its_budget(tmp_path):
    def build():
        return hf_trainer(tmp_path, collator=lambda examples: collate(examples * 100), max_steps=1)

    report = assert_same_run(build, memory="3MiB", micro_batch=None).report
    assert report.peak_bytes <= 3 * MIB < report.unsplit_bytes / 4


def test_a_checkpoint_resumes(tmp_path):
    def run(trainer):
        trainer.train()
        files = list((tmp_path / "checkpoint-1").iterdir())
        assert files and not any(b"wholebatch" in file.read_bytes() for file in files)
        trainer.train(resume_from_checkpoint=str(tmp_path / "checkpoint-1"))

    assert_same_run(lambda: hf_trainer(tmp_path, save_strategy="steps", save_steps=1), run)


def test_the_trainers_own_accumulation_is_explained_and_still_works(tmp_path):
    with pytest.warns(UserWarning, match="steps=2.*counted together.*batch_size by 2") as caught:
        assert_same_run(lambda: hf_trainer(tmp_path, gradient_accumulation_steps=2))
    (message,) = (str(entry.message) for entry in caught if "wholebatch" in str(entry.message))
    assert "denominator" not in message


def test_accumulation_loses_the_denominator_where_the_trainer_counts_no_tokens(tmp_path):
    trainer = hf_trainer(tmp_path, gradient_accumulation_steps=2, max_steps=1)
    trainer.model_accepts_loss_kwargs = False
    with pytest.warns(UserWarning, match="do not share .* a loss's denominator"):
        wb.transformers.wrap(trainer).train()


def test_batches_with_sequence_boundaries_are_not_joined_across_processes(tmp_path, monkeypatch):
    trainer = hf_trainer(tmp_path)
    batch = {"input_ids": torch.ones(1, 5), "cu_seq_lens_q": torch.tensor([0, 2, 5])}
    monkeypatch.setattr(type(trainer.accelerator), "num_processes", 2)
    wb.transformers.wrap(trainer, parallel="batch")
    with pytest.raises(ValueError, match=r'packed or padding-free .* parallel="tasks"'):
        trainer.get_batch_samples(iter([batch]), 1, "cpu")


def test_bad_arguments_are_refused(tmp_path):
    trainer = hf_trainer(tmp_path)
    with pytest.raises(TypeError, match=r"expected a transformers\.Trainer"):
        wb.transformers.wrap(trainer.model)
    with pytest.raises(TypeError, match='parallel="batch"'):
        wb.transformers.wrap(trainer, batch_across=object())
    assert not hasattr(trainer, "report")
