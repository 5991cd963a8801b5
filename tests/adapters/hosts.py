"""Small programs for Lightning and the transformers Trainer, in float64."""

import logging

import lightning
import torch
import torch.nn.functional as F
import torchmetrics
import transformers
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)


def lightning_trainer(package=lightning, **options):
    quiet = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")
    usual = {"accelerator": "cpu", "precision": "64-true", "max_epochs": 2}
    return package.Trainer(**dict.fromkeys(quiet, False) | usual | options)


def rows(count=40, batch_size=16):
    generator = torch.Generator().manual_seed(1)
    x = torch.randn(count, 6, generator=generator, dtype=torch.float64)
    return DataLoader(TensorDataset(x, torch.randint(3, (count,), generator=generator)), batch_size)


class Classifier(lightning.LightningModule):
    """BatchNorm and class weights make an accumulation loop wrong for it."""

    def __init__(self, width=8):
        super().__init__()
        torch.manual_seed(0)
        layers = nn.Linear(6, width), nn.BatchNorm1d(width), nn.Tanh(), nn.Linear(width, 3)
        self.network = nn.Sequential(*layers)
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=3)
        self.register_buffer("class_weights", torch.tensor([1.0, 3.0, 0.5]))

    def training_step(self, batch, _index):
        logits = self.network(batch[0])
        loss = F.cross_entropy(logits, batch[1], self.class_weights)
        self.log("loss", loss, on_step=True, on_epoch=True, sync_dist=True)
        return {"loss": loss, "logits": logits.detach()}

    def validation_step(self, batch, _index):
        self.accuracy.update(self.network(batch[0]), batch[1])
        self.log("accuracy", self.accuracy)

    test_step = validation_step

    def predict_step(self, batch):
        return self.network(batch[0])

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.5, momentum=0.9)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


def tasks(count):
    """A meta-batch: support inputs and targets, then those of the query set."""
    generator = torch.Generator().manual_seed(2)
    shapes = [(7, 2), (7, 1), (5, 2), (5, 1)]
    return [torch.randn(count, *s, generator=generator, dtype=torch.float64) for s in shapes]


class Maml(lightning.LightningModule):
    """Second-order MAML. With `manual`, it calls backward for each task and clips by itself."""

    def __init__(self, manual=False):
        super().__init__()
        torch.manual_seed(0)
        self.network = nn.Sequential(nn.Linear(2, 8), nn.Tanh(), nn.Linear(8, 1))
        self.automatic_optimization = not manual

    def task_loss(self, support, support_targets, query, query_targets):
        def loss(weights, x, y):
            return F.mse_loss(torch.func.functional_call(self.network, weights, x), y)

        weights = dict(self.network.named_parameters())
        for _ in range(2):
            inner = loss(weights, support, support_targets)
            slopes = torch.autograd.grad(inner, list(weights.values()), create_graph=True)
            weights = {n: w - 0.1 * s for (n, w), s in zip(weights.items(), slopes, strict=True)}
        return loss(weights, query, query_targets)

    def training_step(self, batch, _index):
        losses = [self.task_loss(*task) / len(batch[0]) for task in zip(*batch, strict=True)]
        if self.automatic_optimization:
            return sum(losses)
        self.optimizers().zero_grad()
        for loss in losses:
            self.manual_backward(loss)
        nn.utils.clip_grad_norm_(self.parameters(), 0.1)
        self.optimizers().step()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.5)


def next_token_loss(logits, labels, num_items_in_batch=None, **_):
    """The loss of transformers, less its cast to float32, whose rounding could hide a fault."""
    targets = labels[:, 1:].flatten()
    total = F.cross_entropy(logits[:, :-1].flatten(0, 1), targets, reduction="sum")
    return total / (num_items_in_batch or (targets != -100).sum())


def language_model():
    torch.manual_seed(0)
    dropout = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
    sizes = {"vocab_size": 20, "n_positions": 16, "n_embd": 8, "n_layer": 1, "n_head": 2}
    config = transformers.GPT2Config(**sizes, **dropout, bos_token_id=1, eos_token_id=1)
    model = transformers.GPT2LMHeadModel(config).double()
    model.loss_function = next_token_loss
    return model


def sentences(count=24):
    generator = torch.Generator().manual_seed(3)
    lengths = torch.randint(2, 13, (count,), generator=generator).tolist()
    return [{"input_ids": torch.randint(1, 20, (n,), generator=generator)} for n in lengths]


def collate(examples, side="right"):
    """Pads to the longest of the batch."""
    tokens = [example["input_ids"] for example in examples]
    ids = nn.utils.rnn.pad_sequence(tokens, batch_first=True, padding_side=side)
    labels = ids.masked_fill(ids == 0, -100)
    return {"input_ids": ids, "attention_mask": (ids != 0).long(), "labels": labels}


def hf_trainer(folder, kind=transformers.Trainer, collator=collate, **options):
    usual = {
        "per_device_train_batch_size": 12,
        "num_train_epochs": 2,
        "optim": "sgd",
        "learning_rate": 0.1,
        "max_grad_norm": 0.0,
        "logging_steps": 1,
        "save_strategy": "no",
        "use_cpu": True,
        "disable_tqdm": True,
    }
    arguments = transformers.TrainingArguments(str(folder), **usual | options)
    data = {"train_dataset": sentences(), "eval_dataset": sentences(8), "data_collator": collator}
    return kind(language_model(), arguments, **data)


def hf_outcome(trainer):
    logs = [entry for entry in trainer.state.log_history if "loss" in entry or "eval_loss" in entry]
    names = ("loss", "grad_norm", "learning_rate", "eval_loss", "step")
    return {
        "weights": trainer.model.state_dict(),
        "logs": [{name: float(entry[name]) for name in names if name in entry} for entry in logs],
    }
