"""TRL's trainers give the same updates and logs with `wrap`, in a fraction of the memory."""

import random

import pytest
import torch

import wholebatch as wb
from support import TOLERANCE, assert_same, plain_peak
from wholebatch._budget import _current_engine

trl = pytest.importorskip("trl")
peft = pytest.importorskip("peft")
import datasets  # noqa: E402
import tokenizers  # noqa: E402
import transformers  # noqa: E402
from trl.kernels import chunked_logprob  # noqa: E402
from trl.trainer import utils  # noqa: E402

pytestmark = pytest.mark.cpu

WORDS = ["<pad>", "<eos>", *(f"w{index}" for index in range(2, 512))]
PACKED = {"packing": True, "max_length": 128, "rows": 16}
PADDING_FREE = {"padding_free": True, "max_length": None, "rows": 48}


@pytest.fixture(autouse=True)
def narrow_tiles(monkeypatch):
    """TRL's tile has 32,768 columns whatever the vocabulary, which would inflate the plain peak."""
    monkeypatch.setattr(utils, "_CHUNKED_LOGPROB_CHUNK_SIZE", 384)


def tokenizer():
    ids = {word: index for index, word in enumerate(WORDS)}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(ids, "<pad>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="<pad>", eos_token="<eos>"
    )


def llama(seed=0):
    torch.manual_seed(seed)
    config = transformers.LlamaConfig(
        vocab_size=len(WORDS),
        hidden_size=32,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=2,
        num_key_value_heads=1,
        pad_token_id=0,
        eos_token_id=1,
        bos_token_id=None,
    )
    return transformers.LlamaForCausalLM(config).double()


def texts(rows, **longest):
    draw = random.Random(0)

    def text(most):
        return " " + " ".join(draw.choices(WORDS[2:], k=draw.randint(most // 2, most)))

    columns = {name: [text(most) for _ in range(rows)] for name, most in longest.items()}
    return datasets.Dataset.from_dict(columns)


def reward(completion_ids, **_):
    return [sum(ids) % 7 / 7 for ids in completion_ids]


def build(name, folder, *, lora=False, rows=48, kind=None, **arguments):
    usual = {
        "per_device_train_batch_size": rows,
        "max_steps": 1,
        "optim": "sgd",
        "learning_rate": 0.1,
        "max_grad_norm": 0.0,
        "logging_steps": 1,
        "save_strategy": "no",
        "use_cpu": True,
        "bf16": False,
        "disable_tqdm": True,
    }
    if name == "SFT":
        parts = {"train_dataset": texts(3 * rows, text=60)}
    elif name == "DPO":
        parts = {"train_dataset": texts(2 * rows, prompt=8, chosen=24, rejected=24)}
        parts["ref_model"] = None if lora else llama(1)
    else:
        parts = {"train_dataset": texts(rows, prompt=40), "reward_funcs": reward}
        usual |= {"num_generations": 4, "max_completion_length": 8}
    if lora:  # With the usual zeros, half of the adapters would have no gradient.
        parts["peft_config"] = peft.LoraConfig(
            r=4, target_modules="all-linear", init_lora_weights=False, task_type="CAUSAL_LM"
        )
    config = getattr(trl, f"{name}Config")(str(folder), **usual | arguments)
    kind = kind or getattr(trl, f"{name}Trainer")
    return kind(llama(), args=config, processing_class=tokenizer(), **parts)


def weights_of(trainer):
    return torch.nn.utils.parameters_to_vector(trainer.model.parameters()).detach()


def logs_of(trainer):
    return [
        {name: value for name, value in entry.items() if "time" not in name}
        for entry in trainer.state.log_history
        if "loss" in entry
    ]


def assert_same_training(wrapped, plain, start):
    """TRL's head computes in float32, whatever the model's type."""
    found, wanted = (weights_of(trainer) - start for trainer in (wrapped, plain))
    scale = wanted.abs().max()
    assert scale > 0
    assert_same({"update": found / scale}, {"update": wanted / scale}, TOLERANCE[torch.float32])
    assert len(logs_of(plain)) == plain.args.max_steps
    assert logs_of(wrapped) == [pytest.approx(entry, 1e-5, 1e-6) for entry in logs_of(plain)]


@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
@pytest.mark.parametrize(
    ("name", "arguments"),
    [("SFT", {}), ("SFT", PACKED), ("SFT", PADDING_FREE), ("DPO", {}), ("GRPO", {})],
    ids=["sft", "packed", "padding_free", "dpo", "grpo"],
)
def test_a_trainer_makes_the_same_update_in_a_quarter_of_the_peak(
    tmp_path, device, name, arguments, lora
):
    plain, wrapped = (build(name, tmp_path, lora=lora, **arguments) for _ in range(2))
    start = weights_of(plain)
    transformers.set_seed(0)
    memory = plain_peak(plain.train, (), device) // 4
    transformers.set_seed(0)
    wb.transformers.wrap(wrapped, memory, strict=name != "DPO").train()
    assert_same_training(wrapped, plain, start)
    assert wrapped.model.is_activation_checkpointing
    assert wrapped.report.peak_bytes <= memory


@pytest.mark.parametrize("name", ["GRPO", "RLOO"])
def test_generation_is_outside_the_block_and_scoring_is_inside_one(tmp_path, name):
    arguments = {"beta": 0.1, "num_iterations": 2, "steps_per_generation": 2, "max_steps": 3}
    plain, wrapped = (build(name, tmp_path, lora=True, rows=8, **arguments) for _ in range(2))
    start, calls = weights_of(plain), set()

    def note(_module, _args, kwargs):
        purpose = "loss" if torch.is_grad_enabled() else "scores"
        calls.add(("tokens" if kwargs["use_cache"] else purpose, _current_engine() is not None))

    wrapped.model.get_decoder().register_forward_pre_hook(note, with_kwargs=True)
    for trainer in (plain, wb.transformers.wrap(wrapped, micro_batch=3, strict=True)):
        transformers.set_seed(0)
        trainer.train()
    assert_same_training(wrapped, plain, start)
    assert calls == {("tokens", False), ("scores", True), ("loss", True)}
    assert any(sweep.micro_batch < sweep.rows == 8 for sweep in wrapped.report.sweeps)


def test_a_batch_longer_than_trls_tile_is_cut_and_the_tile_is_put_back(tmp_path, monkeypatch):
    monkeypatch.setattr(chunked_logprob, "TOKEN_CHUNK_SIZE", 100)
    plain, wrapped = (build("SFT", tmp_path, rows=8) for _ in range(2))
    start = weights_of(plain)
    plain.train()
    wb.transformers.wrap(wrapped, micro_batch=3, strict=True).train()
    assert_same_training(wrapped, plain, start)
    assert (chunked_logprob.TOKEN_CHUNK_SIZE, utils._CHUNKED_LOGPROB_CHUNK_SIZE) == (100, 384)


def test_a_step_that_does_not_fit_leaves_the_trainer_and_trl_as_they_were(tmp_path):
    trainer = wb.transformers.wrap(build("GRPO", tmp_path, rows=4), 10_000)
    with pytest.raises(wb.BudgetError):
        trainer.train()
    assert _current_engine() is None and utils._CHUNKED_LOGPROB_CHUNK_SIZE == 384
    assert "_prepare_inputs" not in vars(trainer)
    assert all(parameter.grad is None for parameter in trainer.model.parameters())


def test_a_step_that_generates_by_itself_is_told_that_it_had_no_budget(tmp_path):
    class Own(trl.GRPOTrainer):
        def training_step(self, model, inputs, num_items_in_batch):
            return torch.zeros(())

    with pytest.raises(RuntimeError, match="training_step of Own ran with no budget"):
        wb.transformers.wrap(build("GRPO", tmp_path, rows=4, kind=Own)).train()


@pytest.mark.parametrize(
    ("name", "arguments", "expected"),
    [
        ("SFT", {}, "counted together"),
        ("DPO", {}, "denominator"),
        ("GRPO", {}, "counted together"),
        ("GRPO", {"loss_type": "bnpo"}, "denominator"),
    ],
)
def test_the_warning_about_accumulation_knows_who_counts_tokens(
    tmp_path, name, arguments, expected
):
    trainer = build(name, tmp_path, rows=4, gradient_accumulation_steps=2, **arguments)
    batches = iter(wb.transformers.wrap(trainer).get_train_dataloader())
    with pytest.warns(UserWarning, match=expected):
        trainer.get_batch_samples(batches, 2, trainer.args.device)


def test_trls_rows_are_not_joined_across_processes(tmp_path, monkeypatch):
    trainer = build("DPO", tmp_path, rows=2)
    monkeypatch.setattr(type(trainer.accelerator), "num_processes", 2)
    with pytest.raises(ValueError, match=r"DPOTrainer .* Leave parallel out"):
        wb.transformers.wrap(trainer, parallel="batch")
