"""Published models, unchanged and in training mode, against plain PyTorch in float64.

The configurations are narrow, and the batches long enough for activations to outweigh the
gradients and the recorded graph, as they do at full size.
"""

from collections.abc import Callable
from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import rnn

import wholebatch as wb
from support import TOLERANCE, assert_exact, assert_same, plain_peak, random_plans, run_step

pytestmark = pytest.mark.usefixtures("float64")

VOCABULARY = 96
CLASSES = 10


@dataclass
class Case:
    """A model, a batch of keyword arguments, and the model's loss on them."""

    model: nn.Module
    batch: dict
    loss: Callable = lambda model, **batch: model(**batch).loss
    #: The narrowest type that the model computes in, whatever that of its parameters.
    precision: torch.dtype = torch.float64

    def on(self, device):
        """The arguments of `step`."""
        return self.model.train().to(device), {k: v.to(device) for k, v in self.batch.items()}

    def step(self, model, batch):
        loss = self.loss(model, **wb.split(batch))
        loss.backward()
        return loss

    @property
    def tolerance(self):
        return TOLERANCE[self.precision]


def padded_text(rows, length=24):
    """Tokens, a mask, and labels that ignore the padding. The first row has no padding."""
    lengths = torch.randint(length // 3, length + 1, (rows, 1))
    lengths[0] = length
    mask = torch.arange(length) < lengths
    tokens = torch.randint(5, VOCABULARY, (rows, length)) * mask
    return {
        "input_ids": tokens,
        "attention_mask": mask.long(),
        "labels": tokens.masked_fill(~mask, -100),
    }


def images(rows, size):
    return {
        "pixel_values": torch.randn(rows, 3, size, size),
        "labels": torch.randint(CLASSES, (rows,)),
    }


def classification_loss(model, pixel_values, labels):
    return F.cross_entropy(model(pixel_values), labels, label_smoothing=0.1)


def from_transformers(name, **config):
    model = getattr(pytest.importorskip("transformers"), name)
    return model(model.config_class(**config))


#: Weights of the default size would leave attention with gradients too small to tell apart.
TRANSFORMER = {
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "initializer_range": 0.2,
}
TEXT = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}


def gpt2(rows, dropout):
    rates = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), dropout)
    model = from_transformers("GPT2LMHeadModel", n_positions=32, **TRANSFORMER, **TEXT, **rates)
    return Case(model, padded_text(rows), precision=torch.float32)


def bert_model(name, dropout):
    rates = dict.fromkeys(("hidden_dropout_prob", "attention_probs_dropout_prob"), dropout)
    sizes = {"intermediate_size": 32, "max_position_embeddings": 32}
    return from_transformers(name, **sizes, **TRANSFORMER, **TEXT, **rates)


def bert(rows, dropout):
    batch = padded_text(rows)
    batch["labels"][torch.rand(batch["labels"].shape) > 0.3] = -100
    batch["next_sentence_label"] = torch.randint(2, (rows,))
    return Case(bert_model("BertForPreTraining", dropout), batch)


def t5(rows, dropout):
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 2, "num_heads": 2}
    model = from_transformers(
        "T5ForConditionalGeneration",
        decoder_start_token_id=0,
        dropout_rate=dropout,
        **sizes,
        **TEXT,
    )
    batch = padded_text(rows) | {"labels": padded_text(rows, 12)["labels"]}
    return Case(model, batch, precision=torch.float32)


def llama(rows, dropout):
    options = {"intermediate_size": 32, "num_key_value_heads": 1, "attention_dropout": dropout}
    model = from_transformers("LlamaForCausalLM", **options, **TRANSFORMER, **TEXT)
    return Case(model, padded_text(rows), precision=torch.float32)


def vit(rows, dropout):
    rates = dict.fromkeys(("hidden_dropout_prob", "attention_probs_dropout_prob"), dropout)
    sizes = {"image_size": 16, "patch_size": 4, "intermediate_size": 32, "num_labels": CLASSES}
    model = from_transformers("ViTForImageClassification", **sizes, **TRANSFORMER, **rates)
    return Case(model, images(rows, 16))


def whisper(rows, dropout):
    half = {"layers": 2, "attention_heads": 2, "ffn_dim": 32}
    sizes = {f"{part}_{key}": half[key] for part in ("encoder", "decoder") for key in half}
    sizes |= {"d_model": 16, "num_mel_bins": 8, "max_source_positions": 20}
    rates = dict.fromkeys(("dropout", "attention_dropout", "activation_dropout"), dropout)
    model = from_transformers(
        "WhisperForConditionalGeneration",
        decoder_start_token_id=1,
        init_std=0.2,
        **sizes,
        **TEXT,
        **rates,
    )
    batch = {
        "input_features": torch.randn(rows, 8, 40),
        "attention_mask": padded_text(rows, 40)["attention_mask"],
        "labels": padded_text(rows, 12)["labels"],
    }
    return Case(model, batch)


def from_timm(name, rows, dropout, size=32, **config):
    model = pytest.importorskip("timm").create_model(
        name, num_classes=CLASSES, drop_rate=dropout, drop_path_rate=dropout, **config
    )
    return Case(model, images(rows, size), classification_loss)


def resnet50(rows, dropout):
    # By default each block's last scale starts at zero, and with it the gradients before it.
    return from_timm("resnet50", rows, dropout, channels=(4, 4, 8, 8), zero_init_last=False)


def convnext(rows, dropout):
    sizes = {"depths": (1, 1, 2, 1), "dims": (8, 8, 16, 16), "ls_init_value": 0.5}
    return from_timm("convnext_tiny", rows, dropout, **sizes)


def efficientnet(rows, dropout):
    return from_timm("test_efficientnet", rows, dropout)


def swin(rows, dropout):
    sizes = {"embed_dim": 8, "depths": (2, 2), "num_heads": (1, 2), "window_size": 2}
    return from_timm("swin_tiny_patch4_window7_224", rows, dropout, 16, img_size=16, **sizes)


class UNet(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.down = nn.ModuleList([self.stage(3, 4), self.stage(4, 8)])
        self.bottom = nn.Sequential(self.stage(8, 16), nn.Dropout2d(dropout))
        self.widen = nn.ModuleList(
            [nn.ConvTranspose2d(16, 8, 2, stride=2), nn.Upsample(scale_factor=2, mode="bilinear")]
        )
        self.up = nn.ModuleList([self.stage(16, 8), self.stage(12, 4)])
        self.head = nn.Conv2d(4, 1, 1)

    @staticmethod
    def stage(inputs, outputs):
        convolution = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
        return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True))

    def forward(self, x):
        skips = []
        for stage in self.down:
            skips.append(stage(x))
            x = F.max_pool2d(skips[-1], 2)
        x = self.bottom(x)
        for widen, stage in zip(self.widen, self.up, strict=True):
            x = stage(torch.cat([widen(x), skips.pop()], 1))
        return self.head(x)


def unet(rows, dropout):
    def loss(model, x, mask):
        logits = model(x)
        dice = 2 * (logits.sigmoid() * mask).sum() / (logits.sigmoid().sum() + mask.sum())
        return F.binary_cross_entropy_with_logits(logits, mask) + 1 - dice

    batch = {"x": torch.randn(rows, 3, 12, 12), "mask": torch.rand(rows, 1, 12, 12).round()}
    return Case(UNet(dropout), batch, loss)


def with_embedding_and_head(body, width=16):
    parts = {"embed": nn.Embedding(VOCABULARY, 16, padding_idx=0), "body": body}
    return nn.ModuleDict(parts | {"head": nn.Linear(width, VOCABULARY)})


def transformer(rows, dropout):
    def loss(model, source, target):
        inputs = target[:, :-1]
        future = torch.ones(11, 11, dtype=torch.bool, device=target.device).triu(1)
        states = model.body(
            model.embed(source),
            model.embed(inputs),
            tgt_mask=future,
            src_key_padding_mask=source == 0,
            tgt_key_padding_mask=inputs == 0,
            memory_key_padding_mask=source == 0,
        )
        return F.cross_entropy(model.head(states).transpose(1, 2), target[:, 1:], ignore_index=0)

    model = with_embedding_and_head(nn.Transformer(16, 2, 2, 2, 32, dropout, batch_first=True))
    batch = {"source": padded_text(rows)["input_ids"], "target": padded_text(rows, 12)["input_ids"]}
    return Case(model, batch, loss)


def recurrent(kind, rows, dropout):
    def loss(model, input_ids, attention_mask, labels):
        states, _ = model.body(model.embed(input_ids))
        return F.cross_entropy(model.head(states).flatten(0, 1), labels.flatten())

    body = kind(16, 16, 2, batch_first=True, dropout=dropout, bidirectional=True)
    return Case(with_embedding_and_head(body, 32), padded_text(rows, 6), loss)


def lstm(rows, dropout):
    return recurrent(nn.LSTM, rows, dropout)


def gru(rows, dropout):
    return recurrent(nn.GRU, rows, dropout)


def sentence_pairs(rows, dropout):
    library = pytest.importorskip("sentence_transformers.sentence_transformer")

    class Encoder(nn.Module):
        """Stands for the library's own, which would load a tokenizer."""

        def __init__(self):
            super().__init__()
            self.bert = bert_model("BertModel", dropout)

        def forward(self, features):
            return features | {"token_embeddings": self.bert(**features).last_hidden_state}

    def loss(model, anchors, positives):
        texts = [{"input_ids": x, "attention_mask": (x != 0).long()} for x in (anchors, positives)]
        return model(texts, labels=None)

    modules = [Encoder(), library.modules.Pooling(16), library.modules.Normalize()]
    encoder = library.SentenceTransformer(modules=modules, device="cpu")
    batch = {key: padded_text(rows)["input_ids"] for key in ("anchors", "positives")}
    return Case(library.losses.MultipleNegativesRankingLoss(encoder), batch, loss)


#: With the rows of a batch that is large for each.
MODELS = {
    gpt2: 128,
    bert: 128,
    t5: 192,
    llama: 128,
    vit: 256,
    whisper: 192,
    resnet50: 64,
    convnext: 128,
    efficientnet: 64,
    swin: 384,
    unet: 192,
    transformer: 256,
    lstm: 512,
    gru: 512,
    sentence_pairs: 128,
}
every_model = pytest.mark.parametrize("build", MODELS, ids=lambda build: build.__name__)


@every_model
def test_a_model_is_exact_in_a_quarter_of_its_plain_peak(build, device):
    case = build(MODELS[build], dropout=0.0)
    args = case.on(device)
    memory = plain_peak(case.step, args, device) // 4
    report = assert_exact(case.step, *args, tolerance=case.tolerance, memory=memory, strict=True)
    assert report.peak_bytes <= memory


@every_model
def test_dropout_drawn_by_torch_is_exact(build, device):
    case = build(7, dropout=0.2)
    # cuDNN draws an RNN's masks inside its kernel, which then has to run whole.
    is_whole = device.type == "cuda" and build in (lstm, gru)
    options = {"micro_batch": 3, "strict": not is_whole, "random": "torch"}
    assert_exact(case.step, *case.on(device), tolerance=case.tolerance, **options)


@every_model
def test_dropout_drawn_by_counter_is_the_same_in_a_quarter_of_the_plain_peak(build, device):
    case = build(MODELS[build], dropout=0.2)
    args = case.on(device)
    expected, roomy = run_step(case.step, *args, strict=True)
    actual, tight = run_step(case.step, *args, strict=True, memory=roomy.unsplit_bytes // 4)
    assert_same(actual, expected, case.tolerance)
    assert tight.counter_draws > 0
    assert tight.peak_bytes <= roomy.unsplit_bytes // 4


@every_model
def test_a_model_is_the_same_along_any_axes(build, device, request):
    case = build(7, dropout=0.2)
    args = case.on(device)
    expected, _ = run_step(case.step, *args)
    for seed in range(max(2, request.config.getoption("--programs") // 100)):
        with random_plans(seed):
            actual, _ = run_step(case.step, *args)
        assert_same(actual, expected, case.tolerance)


@every_model
def test_a_model_is_exact_in_inference_mode(build, device):
    @torch.inference_mode()
    def evaluate(model, batch):
        return case.loss(model.eval(), **wb.split(batch))

    case = build(7, dropout=0.2)
    assert_exact(evaluate, *case.on(device), tolerance=case.tolerance, micro_batch=3, strict=True)


@pytest.mark.parametrize("build", [gpt2, t5, vit])
def test_the_checkpointing_of_transformers_is_exact(build, device):
    case = build(7, dropout=0.2)
    case.model.gradient_checkpointing_enable()
    options = {"micro_batch": 3, "strict": True, "random": "torch"}
    assert_exact(case.step, *case.on(device), tolerance=case.tolerance, **options)


@pytest.mark.values
def test_generation_is_exact(device):
    def generate(model, batch):
        tokens = wb.split(batch["input_ids"])
        return model.eval().generate(tokens, attention_mask=tokens != 0, max_new_tokens=4)

    assert_exact(generate, *t5(7, dropout=0.0).on(device), micro_batch=3, strict=True)


@pytest.mark.parametrize("build", [gpt2, vit, unet, transformer, lstm, gru])
def test_the_fused_kernels_of_float32_are_exact(build, device):
    torch.set_default_dtype(torch.float32)
    case = build(7, dropout=0.0)
    assert_exact(case.step, *case.on(device), micro_batch=3, strict=True)


def mixtral(experts):
    options = {"intermediate_size": 32, "num_key_value_heads": 1, "num_local_experts": 4}
    options |= {"output_router_logits": True, "router_aux_loss_coef": 0.5}
    model = from_transformers(
        "MixtralForCausalLM", experts_implementation=experts, **options, **TRANSFORMER, **TEXT
    )
    # The grouped product has no float64 kernel.
    dtype = torch.float32 if experts == "grouped_mm" else torch.float64
    return Case(model.to(dtype), padded_text(7), precision=torch.float32)


def packed_sequences():
    def loss(model, input_ids, attention_mask, labels):
        lengths = attention_mask.sum(1).cpu()
        packed = rnn.pack_padded_sequence(
            model.embed(input_ids), lengths, batch_first=True, enforce_sorted=False
        )
        packed, (last, _) = model.body(packed)
        states, _ = rnn.pad_packed_sequence(packed, batch_first=True)
        return F.cross_entropy(model.head(states).transpose(1, 2), labels) + last.square().mean()

    return Case(with_embedding_and_head(nn.LSTM(16, 16, 2)), padded_text(7, 9), loss)


def ctc():
    def loss(model, input_ids, attention_mask, targets):
        states, _ = model.body(model.embed(input_ids.t()))
        scores = model.head(states).log_softmax(2)
        return F.ctc_loss(scores, targets, attention_mask.sum(1), (targets != 0).sum(1))

    batch = padded_text(7) | {"targets": padded_text(7, 4)["input_ids"]}
    del batch["labels"]
    return Case(with_embedding_and_head(nn.GRU(16, 16)), batch, loss)


def wav2vec2():
    sizes = {"conv_dim": (8, 8), "conv_stride": (3, 2), "conv_kernel": (4, 2)}
    sizes |= {"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2}
    model = from_transformers(
        "Wav2Vec2ForCTC", intermediate_size=32, mask_time_prob=0.0, **sizes, **TRANSFORMER, **TEXT
    )
    batch = {
        "input_values": torch.randn(7, 200),
        "attention_mask": padded_text(7, 200)["attention_mask"],
        "labels": padded_text(7, 4)["labels"],
    }
    return Case(model, batch, precision=torch.float32)


def boolean_indexing():
    def loss(model, input_ids, attention_mask, labels):
        states = model.body(model.embed(input_ids))
        states[input_ids % 5 == 0] *= 2
        chosen = attention_mask.bool()
        return F.cross_entropy(model.head(states[chosen]), labels[chosen])

    return Case(with_embedding_and_head(nn.Linear(16, 16)), padded_text(7), loss)


DATA_DEPENDENT = {
    "mixtral-eager": lambda: mixtral("eager"),
    "mixtral-grouped": lambda: mixtral("grouped_mm"),
    "packed": packed_sequences,
    "ctc": ctc,
    "wav2vec2": wav2vec2,
    "boolean": boolean_indexing,
}


@pytest.mark.parametrize("name", DATA_DEPENDENT)
def test_shapes_that_depend_on_data_are_exact_and_any_fallback_is_reported(name, device):
    case = DATA_DEPENDENT[name]()
    args = case.on(device)
    options = {"micro_batch": 3, "random": "torch"}
    report = assert_exact(case.step, *args, tolerance=case.tolerance, **options)
    if report.whole_ops:
        assert all(op.name in str(report) and ".py:" in op.where for op in report.whole_ops)
        with pytest.raises(RuntimeError, match="strict"):
            run_step(case.step, *args, strict=True, **options)
    else:
        run_step(case.step, *args, strict=True, **options)
