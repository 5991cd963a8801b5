"""Lightning gives the same weights, logs and checkpoints with and without `wrap`."""

import pickle

import pytest
import torch
import torchmetrics

import wholebatch as wb
from support import assert_same, requests_to_compile, snapshot

lightning = pytest.importorskip("lightning")
from hosts import Classifier, Maml, lightning_trainer, rows, tasks  # noqa: E402

pytestmark = [
    pytest.mark.usefixtures("float64"),
    pytest.mark.filterwarnings("ignore::lightning.fabric.utilities.warnings.PossibleUserWarning"),
]
MIB = 1 << 20


def fit(trainer, module):
    trainer.fit(module, rows())


def assert_same_run(build=Classifier, run=fit, host=None, **options):
    """Runs a new module with and without the adapter, and returns the wrapped trainer."""
    outcomes = []
    for is_wrapped in (False, True):
        module, trainer = build(), lightning_trainer(**host or {})
        if is_wrapped:
            assert wb.lightning.wrap(trainer, **{"micro_batch": 3} | options) is trainer
        result = run(trainer, module)
        logged = trainer.callback_metrics
        outcomes.append(snapshot(module=module, result=result, logged=logged))
    assert_same(*reversed(outcomes))
    assert any(sweep.micro_batch < sweep.rows for sweep in trainer.report.sweeps)
    return trainer


class Listener(lightning.Callback):
    def __init__(self):
        self.heard = []

    def on_after_backward(self, _trainer, module):
        self.heard.append(module.network[0].weight.grad.norm().item())

    def on_before_optimizer_step(self, _trainer, _module, optimizer):
        self.heard.append(optimizer.param_groups[0]["lr"])

    def on_train_batch_end(self, _trainer, _module, outputs, _batch, _index):
        self.heard.append(outputs["logits"])


def test_clipping_scheduler_logging_and_hooks_run_once_for_each_step():
    def run(trainer, module):
        trainer.callbacks.append(listener := Listener())
        trainer.fit(module, rows())
        assert (trainer.global_step, len(listener.heard)) == (6, 18)
        return listener.heard

    assert_same_run(run=run, host={"gradient_clip_val": 0.1}, strict=True)


@pytest.mark.parametrize(
    ("part", "options", "compiles"),
    [
        ("", {}, False),
        ("whole", {}, True),
        ("layers", {}, True),
        ("whole", {"compile": False}, False),
    ],
)
def test_a_compiled_module_turns_compile_on(part, options, compiles):
    module = Classifier()
    if part == "layers":
        module.network.compile()
    trainer = wb.lightning.wrap(lightning_trainer(), micro_batch=3, **options)
    with requests_to_compile() as request:
        fit(trainer, torch.compile(module) if part == "whole" else module)
    assert request.called == compiles


def test_logging_costs_no_sweep():
    trainer = assert_same_run()
    assert not any("read" in sweep.cause for sweep in trainer.report.sweeps)


def test_a_step_can_read_what_it_has_logged():
    class Reading(Classifier):
        def training_step(self, batch, index):
            loss = super().training_step(batch, index)["loss"]
            return loss / self.trainer.callback_metrics["loss"].item()

    assert_same_run(Reading)


def test_a_step_that_fails_logs_nothing_and_changes_nothing():
    class Failing(Classifier):
        def on_after_backward(self):
            raise KeyError

    module, trainer = Failing(), wb.lightning.wrap(lightning_trainer(), micro_batch=3)
    with pytest.raises(KeyError):
        fit(trainer, module)
    assert not trainer.fit_loop.epoch_loop._results
    assert_same(snapshot(module=module), snapshot(module=Failing()), 0)


def test_validation_test_and_prediction_are_split_too():
    def run(trainer, module):
        trainer.fit(module, rows(), rows(20))
        return trainer.test(module, rows(), verbose=False), trainer.predict(module, rows())

    assert_same_run(run=run)


def test_a_step_stays_inside_its_budget():
    def run(trainer, module):
        trainer.fit(module, rows(2048, 2048))

    host = {"max_epochs": 1}
    report = assert_same_run(
        lambda: Classifier(512), run, host, memory="4MiB", micro_batch=None
    ).report
    assert report.peak_bytes <= 4 * MIB < report.unsplit_bytes / 4


def test_metrics_may_collect_more_than_a_block_keeps_unasked():
    class Collector(Classifier):
        def __init__(self):
            super().__init__()
            self.features = torchmetrics.CatMetric(nan_strategy="disable")

        def validation_step(self, batch, _index):
            self.features.update(batch[0].repeat(1, 50))

    def run(trainer, module):
        trainer.validate(module, rows(256, 256), verbose=False)
        return module.features.compute()

    assert_same_run(Collector, run, memory="2MiB", micro_batch=32)


def test_double_precision_holds_although_only_the_step_has_it_as_default():
    class Promoting(Classifier):
        def training_step(self, batch, _index):
            x, y = batch
            ramp = torch.linspace(0, 1, len(x) * 5000).view(len(x), -1) * x[:, :1]
            return (self.network(x)[:, 0] * ramp.mean(1) * (y / 3 + y.exp() + (y > 0) * 0.1)).mean()

    torch.set_default_dtype(torch.float32)
    assert_same_run(Promoting)
    assert torch.get_default_dtype() == torch.float32


def test_an_optimizer_may_call_the_closure_many_times():
    class Quasi(Classifier):
        def configure_optimizers(self):
            return torch.optim.LBFGS(self.parameters(), 0.1, max_iter=3)

    assert_same_run(Quasi, host={"max_epochs": 1})


def test_an_accumulator_flushes_through_lightnings_wrapper():
    class Streaming(Classifier):
        def training_step(self, batch, _index):
            self.manual_backward(self.network[0](batch[0]).sin().mean())
            self.optimizers().step(weight=len(batch[0]))

        def on_train_epoch_end(self):
            self.optimizers().load_state_dict(self.optimizers().state_dict())
            assert self.optimizers().flush()

        def configure_optimizers(self):
            return wb.optim.Accumulator(torch.optim.SGD(self.parameters(), 0.5), 5)

    module, plain = Streaming(), Classifier()
    module.automatic_optimization = False
    fit(wb.lightning.wrap(lightning_trainer(), micro_batch=3), module)
    optimizer = torch.optim.SGD(plain.parameters(), 0.5)
    for _ in range(2):
        plain.network[0](rows().dataset.tensors[0]).sin().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    assert_same(snapshot(network=module.network), snapshot(network=plain.network))


def test_a_step_may_skip_its_batch():
    class Skipping(Classifier):
        def training_step(self, batch, index):
            return None if index == 1 else super().training_step(batch, index)

    with pytest.warns(UserWarning, match="returned `None`"):
        assert_same_run(Skipping)


@pytest.mark.parametrize("manual", [False, True])
def test_second_order_maml(manual):
    def run(trainer, module):
        trainer.fit(module, torch.utils.data.DataLoader([tasks(2)], batch_size=None))

    assert_same_run(lambda: Maml(manual), run, in_dims=1, strict=True)


def test_a_checkpoint_resumes(tmp_path):
    def run(trainer, module):
        trainer.fit(Classifier(), rows())
        trainer.save_checkpoint(tmp_path / "last.ckpt")
        assert b"wholebatch" not in (tmp_path / "last.ckpt").read_bytes()
        trainer.fit_loop.max_epochs = 2
        trainer.fit(module, rows(), ckpt_path=tmp_path / "last.ckpt")
        return trainer.global_step

    assert_same_run(run=run, host={"max_epochs": 1})


def test_lightnings_own_accumulation_is_explained_and_still_works():
    with pytest.warns(UserWarning, match="accumulate_grad_batches=2.*batch_size by 2") as caught:
        assert_same_run(host={"accumulate_grad_batches": 2})
    assert sum("wholebatch" in str(warning.message) for warning in caught) == 1


def test_a_wrapped_trainer_can_be_pickled_and_wrapped_again():
    trainer = wb.lightning.wrap(wb.lightning.wrap(lightning_trainer(), 1), micro_batch=2)
    trainer = pickle.loads(pickle.dumps(trainer))
    fit(trainer, Classifier())
    assert trainer.report.sweeps[0].micro_batch == 2


def test_bad_arguments_are_refused():
    with pytest.raises(TypeError, match="expected a Lightning Trainer"):
        wb.lightning.wrap(Classifier())
    with pytest.raises(ValueError, match='"batch", "tasks" or None'):
        wb.lightning.wrap(lightning_trainer(), parallel="ddp")
    with pytest.raises(TypeError, match='weight goes with parallel="tasks"'):
        wb.lightning.wrap(lightning_trainer(), weight=len)
    sharded = lightning.pytorch.strategies.FSDPStrategy()
    trainer = lightning_trainer()
    trainer._accelerator_connector.strategy = sharded
    with pytest.raises(ValueError, match="FSDPStrategy cannot run"):
        wb.lightning.wrap(trainer)
