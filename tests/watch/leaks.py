"""Small programs that leak, and others that only look as if they did.

Each takes the steps to run, and the watch takes its step whenever the loop asks for the next one.
The line that makes the leaked memory is marked with "# made".
"""

import collections
import ctypes
import functools
import gc
import heapq
import mmap
import queue
import random
import sys
import threading
import types
import warnings

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

import wholebatch as wb

KIB = 1 << 10
#: By program: the kind, the holder, and the bytes a step where they are known.
LEAKS = {}
CLEAN = []


def leak(kind, holder, bytes_per_step=None):
    def register(program):
        LEAKS[program] = kind, holder, bytes_per_step
        return program

    return register


def clean(program):
    CLEAN.append(program)
    return program


def setup(optimizer=torch.optim.Adam):
    model = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 16))
    return model, optimizer(model.parameters(), lr=1e-3)


def batch(rows=64):
    return torch.randn(rows, 16)


def update(optimizer, loss, **options):
    optimizer.zero_grad()
    loss.backward(**options)
    optimizer.step()


@leak("optimizer state", "optimizer.state", 3 * 16 * KIB)
def weight_drop_with_averaging(steps):
    rnns = nn.ModuleList(nn.LSTM(32, 32) for _ in range(3))
    optimizer = torch.optim.ASGD(rnns.parameters(), t0=0)
    for _ in steps:
        for rnn in rnns:
            rnn.weight_hh_l0 = nn.Parameter(F.dropout(rnn.weight_hh_l0.data))  # made
        update(optimizer, sum(rnn(torch.randn(3, 2, 32))[0].sum() for rnn in rnns))
        for param in rnns.parameters():
            param.grad = None
            optimizer.state[param].get("ax")


@leak("optimizer state", "optimizer.state")
def stray_keys_that_share_memory(steps):
    model, optimizer = setup()
    for _ in steps:
        update(optimizer, model(batch()).sum())
        optimizer.state[nn.Parameter(model[0].weight.data)].get("ax")


@leak("running loss", "total")
def running_loss(steps):
    model, optimizer = setup()
    total = 0
    for _ in steps:
        loss = model(batch(random.randint(1, 500))).square().mean()
        update(optimizer, loss)
        total += loss  # made


@leak("running loss", "total")
def running_loss_of_a_bare_tensor(steps):
    weight, total = torch.ones(3, requires_grad=True), torch.zeros(())
    for _ in steps:
        loss = weight.sum()
        loss.backward()
        total = total + loss  # made


class Meter:
    __slots__ = ("count", "sum")

    def __init__(self):
        self.sum = self.count = 0

    def add(self, value):
        self.sum += value  # made
        self.count += 1


@leak("running loss", "meters['loss'].sum")
def running_loss_in_a_meter(steps):
    model, optimizer = setup()
    meters = collections.defaultdict(Meter)
    for _ in steps:
        update(optimizer, loss := model(batch()).square().mean())
        meters["loss"].add(loss)


@leak("running loss", "total")
def running_loss_after_a_block(steps):
    model, optimizer = setup()
    total = 0
    for _ in steps:
        with wb.budget("8MiB", micro_batch=32):
            loss = model(wb.split(batch())).square().mean()
            loss.backward()
        optimizer.step()
        total += loss  # made


@leak("tensors", "outputs", 4 * KIB)
def list_of_outputs(steps):
    model, optimizer = setup()
    outputs, losses = [], []
    for _ in steps:
        output = model(batch())  # made
        update(optimizer, loss := output.sum())
        outputs.append(output.detach())
        losses.append(loss.item())


@leak("tensors", "outputs", (4 + 8 + 4) * KIB)
def list_of_outputs_with_their_graphs(steps):
    model, outputs = setup()[0], []
    for _ in steps:
        outputs.append(model(batch()))  # made


@leak("tensors", "outputs", 4 * KIB)
def list_of_outputs_of_blocks(steps):
    model, outputs = setup()[0], []
    for _ in steps:
        with wb.budget("8MiB", micro_batch=32):
            output = model(wb.split(batch()))  # made
            output.sum().backward()
            outputs.append(wb.keep(output.detach()))


@leak("tensors", "losses")
def list_of_scalars_under_large_noise(steps):
    model, optimizer = setup()
    losses = []
    for step in steps:
        x = batch(random.randint(1, 3000))
        loss = model(x).mean()  # made
        loss.backward()
        if step % 3 == 0:
            optimizer.step()
            optimizer.zero_grad()
        losses.append(loss.detach())


@leak("tensors", "outputs", 2 * KIB)
def list_that_grows_every_other_step(steps):
    outputs = []
    for step in steps:
        if step % 2 == 0:
            outputs.append(torch.ones(KIB))  # made


@leak("tensors", "predictions", 4 * KIB)
def arrays_that_share_memory_with_tensors(steps):
    model, predictions = setup()[0], []
    for _ in steps:
        with torch.inference_mode():
            predictions.append(model(batch()).numpy())  # made


@leak("tensors", "seen", 4 * KIB)
def concatenation(steps):
    seen = torch.empty(0, 16)
    for _ in steps:
        seen = torch.cat([seen, batch()])  # made


@leak("tensors", "model[1].seen", 8 * KIB)
def attribute_filled_by_a_hook(steps):
    model, optimizer = setup()
    model[1].seen = {}
    model[1].register_forward_hook(lambda m, _, y: m.seen.update({len(m.seen): y.detach()}))
    for _ in steps:
        update(optimizer, model(batch()).sum())  # made


@leak("tensors", "model[0]._forward_hooks", 4 * KIB)
def hooks_that_are_never_removed(steps):
    model = setup()[0]
    for _ in steps:
        x = torch.randn(64, 16)  # made
        model[0].register_forward_hook(lambda *_, x=x: None)


def recorder():
    recorded = []
    return lambda value: recorded.append(value)


@leak("tensors", "recorded", 4 * KIB)
def closure(steps):
    record = recorder()
    for _ in steps:
        record(torch.ones(KIB))  # made


@leak("tensors", "by_class", 4 * KIB)
def table_of_lists(steps):
    by_class = {label: [] for label in range(12)}
    for _ in steps:
        by_class[random.randrange(12)].append(torch.ones(KIB))  # made


@leak("tensors", "head", 4 * KIB)
def linked_list(steps):
    head = None
    for _ in steps:
        head = types.SimpleNamespace(value=torch.ones(KIB), previous=head)  # made


@leak("tensors", "some_library.CACHE", 4 * KIB)
def cache_of_another_module(steps):
    sys.modules["some_library"] = types.ModuleType("some_library")
    sys.modules["some_library"].CACHE = []
    try:
        for _ in steps:
            sys.modules["some_library"].CACHE.append(torch.ones(KIB))  # made
    finally:
        del sys.modules["some_library"]


@leak("tensors", "made", 4 * KIB)
def list_of_another_thread(steps):
    orders = queue.Queue()

    def work():
        made = []
        while orders.get():
            made.append(torch.ones(KIB))  # made
            orders.task_done()

    threading.Thread(target=work).start()
    try:
        for _ in steps:
            orders.put(True)
            orders.join()
    finally:
        orders.put(False)


@leak("tensors", "outputs", 4 * KIB)
def list_whose_bound_is_turned_off(steps, limit=None, is_fixed=False):
    outputs = []
    for _ in steps:
        outputs.append(torch.ones(KIB))  # made
        if limit is not None and len(outputs) > limit:
            outputs.pop(0)
        if is_fixed:
            outputs = outputs[-2:]
        if len(outputs) > 1000:
            break
    if len(outputs) > 0:
        outputs.clear()


@leak("tensors", "samples", 4 * KIB)
def table_that_is_filled_under_conditions(steps):
    samples, step = {}, 0
    while step < 1000 and (step := next(steps, 0)):
        if step > 4:
            samples[step] = torch.ones(KIB).detach()  # made


def varying_batch():
    return batch(random.randint(48, 80)).tanh()


@leak("tensors", "cached", 12 * KIB)
def function_cached_by_tensor_under_varying_shapes(steps):
    cached = functools.cache(lambda x: x.repeat(2, 1))  # made
    for _ in steps:
        cached(varying_batch())


def table_under_varying_shapes(name, key_of):
    def program(steps):
        table = {}
        for step in steps:
            x = varying_batch()
            if (key := key_of(step, x)) not in table:
                table[key] = x.new_ones(KIB)  # made

    program.__name__ = f"table_by_{name}_under_varying_shapes"
    leak("tensors", "table", 4 * KIB)(program)


table_under_varying_shapes("step", lambda step, x: (step + 20, x.dtype))
table_under_varying_shapes("sample", lambda step, x: f"sample-{random.randrange(10**6)}.png")
table_under_varying_shapes("value", lambda step, x: (len(x), x.sum().item()))
table_under_varying_shapes("object", lambda step, x: (len(x), object()))


@leak("tensors", "by_length", 8 * KIB)
def lists_by_length(steps):
    by_length = {}
    for _ in steps:
        for x in (varying_batch(), varying_batch()):
            by_length.setdefault(len(x), []).append(x.new_ones(KIB))  # made


class Logger:
    seen = collections.deque()  # noqa: RUF012


@leak("tensors", "Logger.seen", 4 * KIB)
def attribute_of_a_class(steps):
    for _ in steps:
        Logger.seen.append(torch.ones(KIB))  # made
    Logger.seen.clear()


@leak("hidden state", "hidden")
def lstm_state(steps):
    lstm = nn.LSTM(16, 16)
    output = loss = hidden = None
    for _ in steps:
        output, hidden = lstm(torch.randn(4, 2, 16), hidden)  # made
        loss = output.square().mean()
        loss.backward(retain_graph=True)


class Agent(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.head, self.state = nn.RNNCell(16, 256), nn.Linear(256, 1), None

    def forward(self, x):
        self.state = self.cell(x, self.state)  # made
        return self.head(self.state)


@leak("hidden state", "agent.state", (64 + 4) * KIB)
def state_in_an_attribute(steps):
    agent = Agent()
    for _ in steps:
        loss = agent(batch()).mean()
        loss.backward(retain_graph=True)


@leak("hidden state", "states[0]")
def state_in_a_bounded_deque(steps):
    cell, states = nn.GRUCell(16, 16), collections.deque([None], maxlen=1)
    for _ in steps:
        states.append(cell(batch(), states[-1]))  # made


@leak("tensors", "epochs[0]")
def list_in_a_bounded_deque(steps):
    epochs = collections.deque([[]], maxlen=2)
    for _ in steps:
        epochs[-1].append(torch.ones(KIB))  # made


@leak("hidden state", "average")
def moving_average_of_weights(steps):
    model, optimizer = setup()
    average = {name: param.detach().clone() for name, param in model.named_parameters()}
    for _ in steps:
        update(optimizer, model(batch()).sum())
        for name, param in model.named_parameters():
            average[name] = average[name].lerp(param, 0.1)  # made


@leak("create_graph", "x.grad")
def cycles_of_new_leaves(steps):
    for _ in steps:
        x = batch().requires_grad_()
        with warnings.catch_warnings(action="ignore"):
            x.sin().sum().backward(create_graph=True)  # made


@leak("create_graph", "the .grad of leaves that no variable refers to")
def cycles_of_models_that_are_gone(steps):
    for _ in steps:
        with warnings.catch_warnings(action="ignore"):
            nn.Linear(16, 16)(batch()).square().sum().backward(create_graph=True)  # made


@leak("create_graph", "model.weight.grad")
def gradients_that_keep_their_graphs(steps):
    model = nn.Linear(16, 16)
    for _ in steps:
        with warnings.catch_warnings(action="ignore"):
            model(batch()).square().sum().backward(create_graph=True)  # made
        model.weight.grad.data.zero_()


@leak("tensors", "code outside Python", 4 * KIB)
def tensors_that_only_native_code_holds(steps):
    capsules = []
    for _ in steps:
        capsules.append(torch.utils.dlpack.to_dlpack(torch.ones(KIB)))  # made


@leak("objects", "arrays", 64 * KIB)
def list_of_arrays(steps):
    arrays = []
    for _ in steps:
        arrays.append(np.ones(64 * KIB, np.uint8))


@leak("objects", "rows")
def list_of_lists_of_numbers(steps):
    rows = []
    for _ in steps:
        rows.extend(batch().tolist())


@leak("garbage", "uncollected garbage", 64 * KIB)
def cycles_with_the_collector_off(steps):
    gc.disable()
    try:
        for _ in steps:
            cycle = [torch.ones(16 * KIB)]
            cycle.append(cycle)
    finally:
        gc.enable()


@leak("native", "native memory", 64 * KIB)
def malloc_without_free(steps):
    libc, (model, optimizer) = ctypes.CDLL(None), setup()
    for _ in steps:
        update(optimizer, model(batch()).sum())
        libc.malloc(64 * KIB)


@leak("native", "native memory", 512 * KIB)
def mappings_that_are_never_closed(steps):
    mappings = []
    for _ in steps:
        mappings.append(mmap.mmap(-1, 512 * KIB))
        mappings[-1].write(bytes(512 * KIB))


@clean
def adam_with_logging(steps):
    model, optimizer = setup()
    log, total, best = [], 0, None
    for step in steps:
        update(optimizer, loss := model(batch()).square().mean())
        total += loss.detach()
        log.append({"step": step, "loss": loss.item()})
        if step % 10 == 0:
            best = {name: value.clone() for name, value in model.state_dict().items()}
    return best


@clean
def warm_up(steps):
    tables = []
    for step in steps:
        tables += [torch.ones(64 * KIB) for _ in range(step <= 16)]


@clean
def long_warm_up(steps):
    tables = []
    for step in steps:
        if step < 60:
            tables.append(torch.ones(KIB))


@clean
def parameters_that_get_their_first_update_one_by_one(steps):
    experts = nn.ModuleList(nn.Linear(16, 16) for _ in range(50))
    optimizer = torch.optim.Adam(experts.parameters())
    for step in steps:
        experts[step % 50](batch()).sum().backward()
        optimizer.step()


@clean
def lbfgs_filling_its_history(steps):
    x = torch.zeros(300, requires_grad=True)
    optimizer = torch.optim.LBFGS([x], max_iter=1, history_size=30, tolerance_change=0)

    def closure():
        optimizer.zero_grad()
        (loss := (torch.logspace(0, 5, 300) * (x - 1).square()).sum()).backward()
        return loss

    for _ in steps:
        optimizer.step(closure)


@clean
def convolutions_on_ever_new_shapes(steps):
    model = nn.Conv2d(8, 8, 3)
    optimizer = torch.optim.SGD(model.parameters())
    for _ in steps:
        x = torch.randn(2, 8, random.randint(8, 24), random.randint(8, 24))
        update(optimizer, model(x).mean())


@clean
def blocks_on_varying_lengths(steps):
    model, optimizer = setup()
    for _ in steps:
        with wb.budget("8MiB", micro_batch=4):
            model(wb.split(torch.randn(8, random.randint(1, 150), 16))).mean().backward()
        optimizer.step()


@clean
def ever_longer_sequences(steps):
    weight = torch.ones(16, requires_grad=True)
    for step in steps:
        x = batch(10 + step)
        x = torch.cat([torch.zeros(1, 16), x])
        states = [weight]
        for row in x[::8]:
            states.append(states[-1] * row)
        as_numbers = x.tolist()
    return as_numbers


@clean
def masks_cached_by_length(steps):
    masks = {}
    for _ in steps:
        if (length := random.randint(1, 100)) not in masks:
            masks[length] = torch.ones(length, length).tril()


@clean
def masks_cached_by_shape_in_other_ways(steps):
    layers, by_layer, by_text, nested = [nn.Identity() for _ in range(3)], {}, {}, {}
    cached = functools.cache(lambda length, device: torch.ones(length, device=device))
    for _ in steps:
        x = batch(random.randint(1, 1000)).tanh()
        cached(np.int64(len(x)), device=x.device)
        by_text.setdefault(f"{x.shape} {x.dtype}", x)
        nested.setdefault(len(x) % 7, {}).setdefault(len(x), x + 1)
        for layer in layers:
            by_layer.setdefault((layer, x.shape, x.device), x * 2)


@clean
def masks_cached_by_a_length_that_only_rises(steps):
    masks = {}
    for length in steps:
        if length not in masks:
            masks[length] = torch.ones(length, length).tril()


@clean
def bounded_deque(steps):
    recent = collections.deque(maxlen=500)
    for _ in steps:
        recent.append(batch())


@clean
def bounded_queue_and_cache(steps):
    waiting, cached = queue.Queue(80), functools.lru_cache(90)(lambda _: batch())
    for step in steps:
        if waiting.full():
            waiting.get()
        waiting.put(batch())
        cached(step)


def push(items, item):
    items.append(item)
    del items[:-70]


@clean
def lists_trimmed_by_hand(steps):
    popped, sliced, pushed, best, bank = [], [], [], [], batch()
    ring, slots = {}, [None] * 90
    for step in steps:
        popped.append(batch())
        if len(popped) > 50:
            popped.pop(0)
        sliced = [*sliced[-60:], batch()]
        push(pushed, batch())
        heapq.heappush(best, (random.random(), batch()))
        while len(best) > 40:
            heapq.heappop(best)
        bank = torch.cat([bank, batch()])[-5000:]
        ring[step % 80] = batch()
        slots[step - step // 90 * 90] = batch()


@clean
def list_that_is_passed_over_once_full(steps):
    samples = []
    for _ in steps:
        if len(samples) >= 100:
            continue
        samples.append(batch())


class Replay:
    def __init__(self, capacity):
        self.capacity, self.memory, self.position = capacity, [], 0

    def push(self, *transition):
        if len(self.memory) < self.capacity:
            self.memory.append(None)
        self.memory[self.position] = transition
        self.position = (self.position + 1) % self.capacity


@clean
def replay_buffer(steps):
    replay = Replay(10_000)
    for _ in steps:
        replay.push(batch(), np.ones(4 * KIB))


@clean
def buffer_that_is_touched_page_by_page(steps):
    frames = np.zeros((200, 256 * KIB), np.uint8)
    for step in steps:
        frames[step - 1] = 1


@clean
def samples_that_move_between_lists(steps):
    waiting, done = [batch() for _ in range(200)], []
    recent = collections.deque(maxlen=200)
    for _ in steps:
        done.append(waiting.pop())
        recent.append(bytes(8 * KIB))  # This starts a search.


@clean
def bounded_inner_loop(steps):
    model, optimizer = setup()
    maml = wb.meta.MAML(model, lr=0.1)
    for _ in steps:
        learner = maml.clone()
        for _ in range(random.randint(1, 3)):
            learner.adapt(learner(batch(4)).square().mean())
        update(optimizer, learner(batch(4)).square().mean())


@clean
def steps_inside_an_inner_loop(steps):
    weight = torch.ones(16, requires_grad=True)
    for _ in steps:
        fast = weight
        for _ in zip(range(14), steps, strict=False):
            (grad,) = torch.autograd.grad(fast.sin().sum(), fast, create_graph=True)
            fast = fast - grad
        fast.sum().backward()


@clean
def truncated_backpropagation(steps):
    cell, hidden, loss = nn.RNNCell(16, 16), None, 0
    for step in steps:
        hidden = cell(batch(), hidden)
        loss = loss + hidden.mean()
        if step % 35 == 0:
            loss.backward()
            hidden, loss = hidden.detach(), 0


@clean
def create_graph_with_gradients_reset(steps):
    model, optimizer = setup()
    for _ in steps:
        with warnings.catch_warnings(action="ignore"):
            update(optimizer, model(batch()).square().mean(), create_graph=True)


@clean
def cycles_that_the_collector_frees(steps):
    for _ in steps:
        cycle = [batch()]
        cycle.append(cycle)
