"""PyTorch's features inside a block, against the same code outside one."""

import copy
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import distributed, func, nn
from torch.nn.utils import parametrizations, parametrize, prune
from torch.utils import checkpoint

import wholebatch as wb
from support import assert_exact, assert_same, run_step, snapshot

pytestmark = pytest.mark.usefixtures("float64")

ROWS = 11
SPLIT = {"micro_batch": 4, "strict": True}


def mlp(*middle):
    return nn.Sequential(nn.Linear(6, 16), *middle, nn.Tanh(), nn.Linear(16, 3))


def convnet():
    return nn.Sequential(
        nn.Conv2d(3, 8, 3, padding=1, bias=False),
        nn.BatchNorm2d(8),
        nn.ReLU(inplace=True),
        nn.MaxPool2d(2),
        nn.Conv2d(8, 8, 3, padding=1, groups=2),
        nn.GroupNorm(2, 8),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(8, 3),
    )


def attention():
    encoder = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=True)
    return nn.Sequential(nn.TransformerEncoder(encoder, 2), nn.Flatten(), nn.Linear(128, 3))


@pytest.fixture
def batch(float64, device):
    return torch.randn(ROWS, 6, device=device), torch.randint(3, (ROWS,), device=device)


def loss_of(model, x, y):
    x, y = wb.split((x, y))
    return F.cross_entropy(model(x), y)


def train(model, x, y):
    loss = loss_of(model, x, y)
    loss.backward()
    return loss


def gradient_vector(model):
    return torch.cat([p.grad.double().flatten() for p in model.parameters()])


# Mixed precision


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    ("build", "shape"), [(mlp, (6,)), (convnet, (3, 8, 8)), (attention, (16, 8))]
)
def test_autocast_keeps_its_types_and_its_accuracy(build, shape, dtype, device):
    def step(model, x, y):
        with torch.autocast(device.type, dtype):
            logits = model(wb.split(x))
            loss = F.cross_entropy(logits, y)
        loss.backward()
        return logits.dtype, loss.dtype

    exact = build().to(device)
    x, y = torch.randn(64, *shape, device=device), torch.randint(3, (64,), device=device)
    plain, split = copy.deepcopy(exact).float(), copy.deepcopy(exact).float()
    train(exact, x, y)
    with wb.budget(micro_batch=5, strict=True):
        types = step(split, x.float(), y)
    assert types == step(plain, x.float(), y) == (dtype, torch.float32)
    errors = [(gradient_vector(m) - gradient_vector(exact)).norm() for m in (split, plain)]
    assert errors[0] <= 2 * errors[1]


def test_autocast_may_enclose_the_block_and_its_cached_casts_outlive_it(batch, device):
    model, x = mlp().float().to(device), batch[0].float()
    with torch.autocast(device.type, torch.bfloat16):
        expected = copy.deepcopy(model)(x)
        for _ in range(2):
            with wb.budget(**SPLIT):
                train(model, x, batch[1])
        torch.testing.assert_close(model(x), expected)


@pytest.mark.parametrize("inside", [False, True], ids=["step-after", "step-inside"])
@pytest.mark.parametrize("fused", [False, True], ids=["unfused", "fused"])
def test_a_grad_scaler_steps_and_skips_as_it_does_without_a_block(inside, fused, batch, device):
    def three_steps(enabled):
        torch.manual_seed(0)
        model = mlp().float().to(device)
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, fused=fused)
        scaler = torch.amp.GradScaler(device.type, growth_interval=1)
        scales = []

        def update():
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            scaler.step(optimizer)
            scaler.update()

        for factor in (1, torch.inf, 1):
            optimizer.zero_grad()
            with wb.budget(enabled=enabled, **SPLIT):
                scaler.scale(loss_of(model, batch[0].float(), batch[1]) * factor).backward()
                if inside:
                    update()
            if not inside:
                update()
            scales.append(scaler.get_scale())
        assert scales == [2**17, 2**16, 2**17]
        return snapshot(model=model)

    assert_same(three_steps(True), three_steps(False))


# Checkpointing


def checkpointed(reentrant):
    def step(model, x, y):
        hidden = checkpoint.checkpoint(model[1:4], model[0](wb.split(x)), use_reentrant=reentrant)
        F.cross_entropy(model[4:](hidden), y).backward()

    return step


def normalised_with_dropout():
    return mlp(nn.BatchNorm1d(16), nn.Dropout(0.3), nn.Linear(16, 16))


both_kinds = pytest.mark.parametrize("reentrant", [False, True], ids=["hooks", "reentrant"])


@both_kinds
def test_checkpointing_is_exact_with_dropout_and_batch_norm(reentrant, batch, device):
    model = normalised_with_dropout().to(device)
    assert_exact(checkpointed(reentrant), model, *batch, random="torch", **SPLIT)


@both_kinds
def test_checkpointing_draws_the_same_counter_masks_again(reentrant, batch, device):
    model = normalised_with_dropout().to(device)
    expected, _ = run_step(train, model, *batch, **SPLIT)
    actual, _ = run_step(checkpointed(reentrant), model, *batch, **SPLIT)
    gradients = [path for path in expected if path.endswith(".grad")]
    assert_same({p: actual[p] for p in gradients}, {p: expected[p] for p in gradients})


def test_selective_checkpointing_is_exact(batch, device):
    def step(model, x, y):
        def contexts():
            return checkpoint.create_selective_checkpoint_contexts([torch.ops.aten.addmm.default])

        logits = checkpoint.checkpoint(model, wb.split(x), use_reentrant=False, context_fn=contexts)
        F.cross_entropy(logits, y).backward()

    assert_exact(step, mlp(nn.GELU(), nn.Linear(16, 16)).to(device), *batch, **SPLIT)


# Hooks


def test_module_hooks_run_once_and_see_and_change_the_full_batch(batch, device):
    def step(model, x, y):
        seen = []
        model[0].register_forward_pre_hook(lambda _, args: args[0] - args[0].mean(0))
        model[1].register_forward_hook(lambda _, args, out: seen.append(out.detach()))
        model[2].register_full_backward_pre_hook(lambda _, grads: (grads[0] / grads[0].norm(),))
        model[2].register_full_backward_hook(lambda _, grads, __: seen.append(grads[0].shape[0]))
        train(model, x, y)
        return seen

    assert_exact(step, mlp().to(device), *batch, **SPLIT)


def test_tensor_hooks_get_whole_gradients(batch, device):
    def step(model, x, y):
        norms = []
        model[0].weight.register_hook(lambda grad: grad.clamp(-0.01, 0.01))
        model[0].bias.register_hook(lambda grad: norms.append(grad.norm().item()))
        hidden = model[:2](wb.split(x))
        hidden.register_hook(lambda grad: grad - grad.mean(0))
        hidden.retain_grad()
        F.cross_entropy(model[2](hidden), y).backward()
        return norms, hidden.grad

    assert_exact(step, mlp().to(device), *batch, **SPLIT)


def test_an_optimizer_may_step_from_a_hook_during_backward(batch, device):
    def step(model, x, y):
        optimizers = {p: torch.optim.Adam([p], 0.1) for p in model.parameters()}

        def update(parameter):
            optimizers[parameter].step()
            optimizers[parameter].zero_grad()

        for parameter in model.parameters():
            parameter.register_post_accumulate_grad_hook(update)
        return train(model, x, y), train(model, x, y)

    assert_exact(step, mlp().to(device), *batch, **SPLIT)


def test_hooks_on_saved_tensors_are_honoured(batch, device):
    def step(model, x, y):
        with torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach() * 2, lambda t: t / 2):
            first = model(wb.split(x)).square().mean()
        with torch.autograd.graph.save_on_cpu():
            second = loss_of(model, x, y)
        (first + second).backward()

    assert_exact(step, mlp().to(device), *batch, **SPLIT)


# Custom functions


class Centre(torch.autograd.Function):
    """Reduces over the batch in both directions."""

    @staticmethod
    def forward(ctx, x):
        return x - x.mean(0)

    @staticmethod
    def backward(ctx, grad):
        return grad - grad.mean(0)


class ExpInPlace(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x.exp_())
        ctx.save_for_backward(x)
        return x

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0]


class StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(x):
        return x.sign(), x.abs() < 1

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.mark_non_differentiable(output[1])
        ctx.mask = output[1]

    @staticmethod
    def backward(ctx, grad, _):
        return grad * ctx.mask


class SineInNumPy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        numpy = pytest.importorskip("numpy")
        ctx.cosine = numpy.cos(x.detach().cpu().numpy())
        return torch.from_numpy(numpy.sin(x.detach().cpu().numpy())).to(x.device)

    @staticmethod
    def backward(ctx, grad):
        return torch.from_numpy(grad.cpu().numpy() * ctx.cosine).to(grad.device)


@pytest.mark.parametrize(
    "function",
    [Centre.apply, ExpInPlace.apply, lambda x: StraightThrough.apply(x)[0], SineInNumPy.apply],
    ids=["reducing", "in-place", "straight-through", "numpy"],
)
def test_a_custom_function_is_exact(function, batch, device):
    def step(model, x, y):
        F.cross_entropy(model[2](function(model[0](wb.split(x)))), y).backward()

    assert_exact(step, mlp().to(device), *batch, **SPLIT)


# Parametrizations


class Symmetric(nn.Module):
    def forward(self, weight):
        return weight.triu() + weight.triu(1).mT


@pytest.mark.parametrize(
    "constrain",
    [
        parametrizations.weight_norm,
        parametrizations.spectral_norm,
        parametrizations.orthogonal,
        nn.utils.spectral_norm,
        lambda layer: parametrize.register_parametrization(layer, "weight", Symmetric()),
        lambda layer: prune.l1_unstructured(layer, "weight", 0.5),
    ],
    ids=["weight-norm", "spectral-norm", "orthogonal", "spectral-hook", "symmetric", "pruned"],
)
def test_a_parametrized_weight_is_exact_over_several_steps(constrain, batch, device):
    def two_steps(enabled):
        torch.manual_seed(0)
        model = mlp(constrain(nn.Linear(16, 16))).to(device)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(2):
            optimizer.zero_grad()
            with wb.budget(enabled=enabled, **SPLIT), parametrize.cached():
                train(model, *batch)
            optimizer.step()
        return snapshot(model=model)

    assert_same(two_steps(True), two_steps(False))


# Layouts


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
def test_channels_last_is_exact_and_keeps_its_strides(dtype, batch, device):
    def step(model, x, y):
        features = model[:5](wb.split(x))
        F.cross_entropy(model[5:](features), y).backward()
        return features, features.stride(), x.grad.stride(), model[0].weight.grad.stride()

    model = convnet().to(device, dtype, memory_format=torch.channels_last)
    x = torch.randn(ROWS, 3, 8, 8).to(device, dtype, memory_format=torch.channels_last)
    assert_exact(step, model, x.requires_grad_(), batch[1], **SPLIT)


@pytest.mark.parametrize("kind", [nn.Embedding, nn.EmbeddingBag])
def test_sparse_embedding_gradients_stay_sparse_and_accumulate(kind, device):
    def step(model, tokens):
        for _ in range(2):
            model(wb.split(tokens)).square().mean().backward()
        assert model[0].weight.grad.is_sparse
        torch.optim.SparseAdam(model[0].parameters()).step()

    model = nn.Sequential(kind(50, 6, sparse=True, padding_idx=0), mlp()).to(device)
    assert_exact(step, model, torch.randint(50, (ROWS, 5), device=device), micro_batch=4)


def test_sparse_embedding_gradients_leave_the_rest_of_the_model_split(device):
    def step(model, tokens):
        model(wb.split(tokens)).square().mean().backward()

    layers = nn.Linear(2, 256), nn.Tanh(), nn.Linear(256, 1)
    model = nn.Sequential(nn.Embedding(50, 2, sparse=True), *layers).to(device)
    args = model, torch.randint(50, (512, 4), device=device)
    memory = wb.plan(lambda: step(*args)).unsplit_bytes // 4
    assert assert_exact(step, *args, memory=memory).peak_bytes <= memory


# Ways to differentiate


def test_several_backward_calls_add_up(batch, device):
    def step(model, x, y):
        logits = model(wb.split(x))
        F.cross_entropy(logits, y).backward(retain_graph=True)
        logits.backward(torch.ones_like(logits) / 7, inputs=[model[0].weight])
        model[-1].bias.grad = None
        model[:2](wb.split(x[:7].clone())).square().mean().backward()

    assert_exact(step, mlp(nn.BatchNorm1d(16)).to(device), *batch, **SPLIT)


def test_a_gan_step_with_a_gradient_penalty_and_both_updates_is_exact(batch, device):
    def step(generator, critic, real, noise):
        optimizers = [torch.optim.SGD(m.parameters(), 0.1) for m in (critic, generator)]
        real, noise = wb.split((real, noise))
        fake = generator(noise)
        mixed = torch.lerp(real, fake.detach(), 0.3).requires_grad_()
        (slope,) = torch.autograd.grad(critic(mixed).sum(), mixed, create_graph=True)
        penalty = (slope.norm(dim=1) - 1).square().mean()
        (critic(fake.detach()).mean() - critic(real).mean() + penalty).backward()
        optimizers[0].step()
        (-critic(fake).mean()).backward()
        optimizers[1].step()

    generator = nn.Sequential(mlp(nn.BatchNorm1d(16)), nn.Linear(3, 6)).to(device)
    critic = mlp(nn.LayerNorm(16)).to(device)
    assert_exact(step, generator, critic, batch[0], torch.randn_like(batch[0]), **SPLIT)


def test_autograd_grad_gives_hessian_vector_products_and_leaves_grad_alone(batch, device):
    def step(model, unused, x, y):
        parameters = list(model.parameters())
        grads = torch.autograd.grad(loss_of(model, x, y), parameters, create_graph=True)
        product = sum((grad * p.detach()).sum() for grad, p in zip(grads, parameters, strict=True))
        return grads, torch.autograd.grad(product, [*parameters, unused], allow_unused=True)

    unused = torch.ones(2, requires_grad=True, device=device)
    assert_exact(step, mlp(nn.BatchNorm1d(16)).to(device), unused, *batch, **SPLIT)


def test_forward_mode_differentiation_is_exact(batch, device):
    def step(model, x, y):
        with torch.autograd.forward_ad.dual_level():
            dual = torch.autograd.forward_ad.make_dual(wb.split(x), x.cos())
            return tuple(torch.autograd.forward_ad.unpack_dual(F.cross_entropy(model(dual), y)))

    assert_exact(step, mlp().to(device), *batch, **SPLIT)


def test_anomaly_detection_finds_a_nan_in_backward(batch, device):
    model = mlp().to(device)
    with warnings.catch_warnings(action="ignore"), torch.autograd.detect_anomaly():
        assert_exact(train, model, *batch, **SPLIT)
        with pytest.raises(RuntimeError, match="returned nan"), wb.budget(**SPLIT):
            (model(wb.split(batch[0])) * 0).sqrt().mul(0).sum().backward()


# Evaluation


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("mode_is_outer", [False, True], ids=["inner", "outer"])
@pytest.mark.parametrize(("build", "shape"), [(convnet, (3, 8, 8)), (attention, (16, 8))])
def test_evaluation_is_exact_in_a_quarter_of_its_peak(build, shape, mode, mode_is_outer, device):
    model = build().to(device).eval()
    x, y = torch.randn(512, *shape, device=device), torch.randint(3, (512,), device=device)

    @mode()
    def evaluate(x, y):
        logits = model(x)
        return logits, F.cross_entropy(logits, y), (logits.argmax(1) == y).sum().item()

    memory = wb.plan(evaluate, x, y).unsplit_bytes // 4
    wrapped = wb.wrap(evaluate, memory, strict=True)
    actual = (mode()(wrapped) if mode_is_outer else wrapped)(x, y)
    assert_same(snapshot(result=actual), snapshot(result=evaluate(x, y)))
    assert actual[0].is_inference() == (mode is torch.inference_mode)
    assert wrapped.report.peak_bytes <= memory


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_an_encoder_is_evaluated_without_the_fast_path_that_zeroes_padding(device, monkeypatch):
    @torch.no_grad()
    def evaluate(encoder, x, padding):
        return encoder(wb.split(x), src_key_padding_mask=padding)

    padding = (torch.arange(16) > torch.randint(16, (ROWS, 1))).to(device)
    args = attention()[0].to(device).eval(), torch.randn(ROWS, 16, 8, device=device), padding
    actual = run_step(evaluate, *args, **SPLIT)[0]["result"]
    torch.testing.assert_close(actual[~padding], evaluate(*args)[~padding])
    monkeypatch.setattr(torch.backends.mha, "get_fastpath_enabled", lambda: False)
    torch.testing.assert_close(actual, evaluate(*args))


# Compiled models


@pytest.mark.parametrize("fullgraph", [False, True])
def test_a_compiled_model_runs_uncompiled_in_a_block_and_compiled_outside(fullgraph, batch, device):
    calls = []

    def backend(graph, _):
        def run(*tensors):
            calls.append([tensor.data_ptr() for tensor in tensors])  # As generated kernels do.
            return graph(*tensors)

        return run

    def step(model, x, y):
        return train(torch.compile(model, backend=backend, fullgraph=fullgraph), x, y)

    torch.compiler.reset()
    model = mlp(nn.BatchNorm1d(16)).to(device)
    for count in range(2):  # Before and after it has been compiled.
        actual, _ = run_step(step, model, *batch, **SPLIT)
        assert len(calls) == count
        expected, _ = run_step(step, model, *batch, enabled=False)
        assert len(calls) == count + 1
        assert_same(actual, expected)


def test_a_block_inside_a_compiled_function_says_to_open_it_outside(batch, device):
    model = mlp().to(device)
    torch.compiler.reset()
    with (
        pytest.raises(RuntimeError, match="around the call"),
        warnings.catch_warnings(action="ignore"),
    ):
        torch.compile(wb.wrap(lambda x: model(x).sum()), backend="eager")(batch[0])
    assert_exact(train, model, *batch, **SPLIT)


# Transforms


def clipped_sum_of_row_gradients(loss, weights, x):
    grads = func.vmap(func.grad(loss), in_dims=(None, 0))(weights, x)
    norms = sum(grad.flatten(1).square().sum(1) for grad in grads.values()).sqrt()
    return [torch.einsum("b,b...", 1 / norms.clamp(min=1), grad) for grad in grads.values()]


def ensemble(loss, weights, x):
    members = {name: torch.stack([weight, 2 * weight]) for name, weight in weights.items()}
    return func.vmap(func.grad(loss), in_dims=(0, None))(members, x)


TRANSFORMS = {
    "grad": lambda loss, weights, x: func.grad_and_value(loss)(weights, x),
    "jvp": lambda loss, weights, x: func.jvp(lambda w: loss(w, x), (weights,), (weights,)),
    "hessian": lambda loss, weights, x: func.hessian(loss)({"0.bias": weights["0.bias"]}, x),
    "jacrev": lambda loss, weights, x: func.vmap(func.jacrev(loss, 1), (None, 0))(weights, x),
    "functionalize": lambda loss, weights, x: func.functionalize(loss)(weights, x),
    "row-gradients": clipped_sum_of_row_gradients,
    "ensemble": ensemble,
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_a_functional_transform_is_exact(name, batch, device):
    def step(model, x):
        def loss(weights, x):
            return func.functional_call(model, weights, x).square().mean()

        weights = {name: p.detach() for name, p in model.named_parameters()}
        return TRANSFORMS[name](loss, weights, wb.split(x))

    assert_exact(step, mlp(nn.ReLU(inplace=True)).to(device), batch[0], **SPLIT)


def test_a_value_can_be_read_inside_a_transform(batch):
    def step(x):
        seen = []

        def loss(weight):
            value = (x * weight).square().mean()
            seen.extend([value.item(), value.tolist(), repr(value)])
            return value

        wb.split(x)
        return func.grad(loss)(x.new_ones(6)), seen

    assert_exact(step, batch[0], **SPLIT)


@pytest.mark.parametrize("transform", [func.grad, func.vmap])
def test_splitting_inside_a_transform_says_to_split_before_it(transform, batch):
    with pytest.raises(ValueError, match="Split it before"), wb.budget():
        transform(lambda x: wb.split(x).sum())(batch[0])


# Several devices and processes


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_model_on_two_gpus_is_refused():
    first, second = mlp().to("cuda:0"), nn.Linear(3, 3).to("cuda:1")
    with pytest.raises(ValueError, match="Put the model on one device"), wb.budget():
        second(first(wb.split(torch.randn(ROWS, 6, device="cuda:0"))).to("cuda:1"))


def test_a_model_may_keep_a_layer_on_the_cpu(batch, device):
    def step(table, model, tokens, y):
        F.cross_entropy(model(table(wb.split(tokens)).to(device, copy=True)), y).backward()

    tokens = torch.randint(50, (ROWS,))
    assert_exact(step, nn.Embedding(50, 6), mlp().to(device), tokens, batch[1], **SPLIT)


def test_data_parallel_is_exact_on_one_device_and_refused_on_more(batch, device):
    if device.type == "cpu" and torch.cuda.is_available():
        pytest.skip("DataParallel would move the model to a GPU")
    model = nn.DataParallel(mlp().to(device), [device])
    assert_exact(train, model, *batch, **SPLIT)
    model.device_ids = [0, 1]
    with pytest.raises(RuntimeError, match=r"over 2\. Call model\.module"), wb.budget():
        train(model, *batch)


@pytest.fixture
def process_group(tmp_path):
    if not distributed.is_available():
        pytest.skip("needs torch.distributed")
    store = distributed.FileStore(str(tmp_path / "store"), 1)
    distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    yield
    distributed.destroy_process_group()


@pytest.mark.usefixtures("process_group")
@pytest.mark.parametrize("option", [None, "gradient_as_bucket_view", "find_unused_parameters"])
def test_ddp_runs_in_a_block_and_so_does_its_module(option, batch, device):
    expected = mlp(nn.BatchNorm1d(16)).to(device)
    options = {option: True} if option else {}
    model = nn.parallel.DistributedDataParallel(copy.deepcopy(expected), **options)
    with wb.budget(**SPLIT):
        train(model, *batch)
    train(expected, *batch)
    for _ in range(2):
        with wb.budget(**SPLIT):
            train(model.module, *batch)
        for parameter in model.parameters():
            distributed.all_reduce(parameter.grad.div_(distributed.get_world_size()))
        train(model, *batch)  # The wrapper still works outside a block.
        train(expected, *batch)
        train(expected, *batch)
    assert_same(snapshot(model=model.module), snapshot(model=expected))


@pytest.mark.usefixtures("process_group")
@pytest.mark.filterwarnings("ignore:FSDP is switching")
def test_the_older_fsdp_is_refused_before_it_changes_anything(batch, device):
    from torch.distributed import fsdp

    model = mlp().to(device)
    expected = loss_of(model, *batch)
    model = fsdp.FullyShardedDataParallel(model, device_id=device)
    with pytest.raises(RuntimeError, match="fully_shard instead"), wb.budget(**SPLIT):
        train(model, *batch)
    torch.testing.assert_close(train(model, *batch), expected)
