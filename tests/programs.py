"""Random programs as Python source. Each line is tried in plain PyTorch before it is accepted."""

import itertools
import random
from dataclasses import dataclass

import torch
import torch.nn.functional as F

import cuda_mock
import wholebatch as wb

# In a template, {a} is the chosen tensor and {b} another that broadcasts with it, {c} has its
# shape, {d} and {e} are dimensions of it, {n} is the size of {d}, and {i} < {j} lie within that.
# {half} is float16 or bfloat16.
POINTWISE = [
    "{a}.tanh()",
    "{a}.sin() * 2",
    "F.gelu({a})",
    "F.softplus({a})",
    "({a} - 0.3).relu()",
    "{a}.clone()",
    "{a} + {b}",
    "{a} * {b}",
    "{a} - 0.5 * {b}",
    "{a} / ({b}.square() + 1)",
    "torch.where({b} > 0.3, {a}, -{a})",
    "{a}.masked_fill({c} > 0.3, 0.5)",
    "torch.addcmul({a}, {b}, {a}, value=0.5)",
    "torch.zeros_like({a})",
    "torch.full({shape}, 0.7)",
    "{a}.new_ones({shape}) * {b}",
    "torch.arange({n}).div({n}).view({along}) + {a}",
    "torch._foreach_add([{a}, {c}], [{c}, {a}], alpha=0.5)[-1]",
    "torch._foreach_tanh([{b}, {a}])[1]",
    # These round as plain PyTorch does in any plan, since they add nothing up.
    "{a}.to({half}).double()",
    "({a}.to({half}) * {b}.detach().sin().to({half})).double()",
]
VIEWS = [
    "{a}.transpose({d}, {e})",
    "{a}.movedim({d}, {e})",
    "{a}.narrow({d}, {i}, {j} - {i})",
    "{a}.narrow({d}, {i}, 0)",
    "{a}[{before}{i}::2]",
    "{a}.select({d}, {i})",
    "{a}.unsqueeze({d})",
    "{a}.squeeze()",
    "{a}.flatten({d})",
    "{a}.flatten(0, {d})",
    "{a}.reshape({reshaped})",
    "{a}.contiguous()",
    "{a}.permute({order})",
    "{a}.permute({order}).clone().flatten()",
    "{a}.contiguous(memory_format=torch.channels_last)",
    "{a}.chunk(2, {d})[-1]",
    "{a}.chunk(3, {d})[0]",
    "{a}.unsqueeze({d}).expand({expanded})",
    "{a}.expand_as({b})",
    "{a}.diagonal(0, {d}, {e})",
    "{a}.unfold({d}, 2, {k})",
    "{a}.as_strided({strided})",
    "{a}.detach()",
    "{a}.data.transpose_({d}, {e}).unsqueeze_({d})",
    "{a}.data",
    "{a}.data.view(torch.uint8).view(torch.float64)",
    "{a}.data.view(torch.complex128).conj().imag",
    "torch.view_as_complex({a}.unflatten(-1, (-1, 2))).real",
]
MOVEMENT = [
    "torch.cat([{a}, {c}], {d})",
    "torch.cat([{a}, {a}.narrow({d}, {i}, {j} - {i}) * 2], {d})",
    "torch.stack([{a}, {c}], {d})",
    "{a}.flip({d})",
    "{a}.roll(1, {d})",
    "{a}.repeat({repeats})",
    "F.pad({a}, (1, 2))",
    "{a}.index_select({d}, torch.tensor([{j} - 1, {i}, {i}]))",
    "{a}[{before}torch.arange({n})]",
    "{a}.gather({d}, ({c} > 0.3).long())",
    "{a}.scatter_add({d}, ({c} > 0.3).long(), {c})",
    "{a}.cumsum({d}) / {n}",
    "{a}.softmax({d})",
    "{a}.log_softmax({d})",
]
REDUCTIONS = [
    "{a}.mean()",
    "{a}.sum({d}) / {n}",
    "{a}.mean({d}, keepdim=True)",
    "{a}.mean(({d}, {e}))",
    "{a} - {a}.mean({d}, keepdim=True)",
    "{a}.var({d})",
    "{a}.logsumexp({d})",
    "{a}.detach().amax({d})",
    "{a}.detach().min()",
    "({a}.sin() / {n} + 1).prod({d}) / 2",
    "({a} + 3).norm(dim={d})",
    "({a} > 0.3).sum({d}) / {n}",
    "torch.stack(torch._foreach_norm([{a} + 3, {b} + 3])).log1p()",
]
LAYERS = [
    "{a} @ {m}",
    "{a}.mT @ {c} / {a}.size(-2)",
    "{a} @ {c}.mT",
    "F.linear({a}, weight, bias)",
    "F.layer_norm({a}, {a}.shape[-1:], eps=0.1)",
    "F.batch_norm({a}, mean, variance, bias, None, True, eps=0.1)",
    "F.batch_norm({a}, None, None, training=True, eps=0.1)",
    "F.conv1d({a}, weight.view(2, -1, 2)[:, :{a}.size(-2)], padding=1)",
    "F.embedding(labels.clamp(min=0), {a})",
    "F.cross_entropy({a}, labels, ignore_index=-1)",
    "F.mse_loss({a}, {c})",
    "{a} @ other.T",
    "(y @ other.T).log_softmax({k} - 1) @ other / len(other)",
]
READS = [
    "{a} + {b}.mean().item()",
    "{a} * (2 if {b}.mean() > 0.3 else -1)",
    "{a}[{c} > 0.3]",
    "{a}[{c} > 0.3].sum() / {a}.numel()",
    "torch.tensor({a}.tolist())",
    "torch.from_numpy({a}.detach().cpu().numpy().copy()).to({a}.device)",
    "{a} + len(repr({b}.detach() > 0.3)) % 2",
    "{a} - float({a}.detach().amax())",
    "{a} / (1 + int(({b} > 0.3).sum()))",
    "{a} * (1 + torch.equal({a} > 0.3, {c} > 0.3))",
    "{a}[({c} > 0.3).nonzero(as_tuple=True)]",
    "{a} + (0 if weight.grad is None else weight.grad.tanh().mean().item())",
]
WRITES = [
    "{a}.mul_(0.5)",
    "{a}.tanh_()",
    "{a}.add_({b})",
    "{a}.mul_({b})",
    "{a}.copy_({b})",
    "{a}.copy_({c})",
    "{a}.zero_()",
    "{a}.masked_fill_({c} > 0.3, 0.1)",
    "{a}[{before}{i}] = 0.2",
    "{a}[{before}{i}:{j}] += {c}[{before}{i}:{j}]",
    "{a}[{c} > 0.3] = 0.4",
    "{a}[{c} > 0.3] = {b}.mean()",
    "{a}.index_add_({d}, torch.arange({n}).flip(0), {c})",
    "{a}.data.sub_({b}.data, alpha=0.1)",
    "{a}.data.view(torch.int64).bitwise_xor_(-(2**63))",
    "torch.add({c}.data, {b}.data, out={a}.data)",
    "torch._foreach_mul_([{a}.data, {c}.data], 0.9)",
    "torch._foreach_add_([{a}], [{c}], alpha=0.5)",
    "torch._foreach_lerp_([{a}.detach()], [{c}.detach()], 0.25)",
    "torch._foreach_copy_([{a}], [{c}])",
    "{a}.data = {c}.data * 0.5",
    "state.add_({b}.detach().mean())",
    "state[1].copy_({b}.detach().reshape(-1, 4).mean(0))",
]
DRAWS = [
    "F.dropout({a}, 0.3)",
    "{a} + torch.randn_like({a})",
    "{a} * torch.bernoulli({c}.detach().sigmoid())",
    "{a}.data.uniform_()",
]
NOT_FINITE = [
    "{a}.masked_fill({c} > 0.3, -torch.inf)",
    "{a}.masked_fill({c} > 0.3, -torch.inf).softmax({d})",
    "{a}.masked_fill({c} > 0.3, -torch.inf).logsumexp({d})",
    "torch.where({c} > 1.3, torch.nan, {a})",
    "{a}.detach().sigmoid() / ({c} < 1.3)",
    "{a}.nan_to_num(0.1, 2, -2)",
    "torch.where({a}.isfinite(), {a}, 0.2)",
    "{a}.nansum({d}) / {n}",
    "{a}.nanmean({d})",
    "{a}.detach().max({d}).values",
    "{a}.clamp(-2, 2)",
]
#: Sums in half precision of a leaf `p`, whose elements lie between 0.5 and 2.5. Their last bits
#: depend on the order, so no later line uses them.
HALF_SUMS = [
    "p.sum({d})",
    "p.mean()",
    "p.logsumexp({d})",
    "p.log_softmax({d})",
    "p.softmax({d}).square()",  # Its plain sum has no gradient but rounding.
    "p.norm(dim={d})",
    "p.mT @ p / 64",
    "p.cumsum({d})",
    "F.mse_loss(p, torch.zeros_like(p))",
    # In float16 these overflow on the way, and not at the end.
    "p.mul(20000).mean({d})",
    "p.mul(200).norm() / 200",
]
FAMILIES = [POINTWISE, VIEWS, MOVEMENT, REDUCTIONS, LAYERS, READS, WRITES, DRAWS, HALF_SUMS]
SHARES = [4, 6, 2, 2, 3, 1.2, 5, 0, 0.6]
#: A program with draws must run whatever is drawn, so none of its shapes may depend on data.
SHARES_WITH_DRAWS = [4, 6, 2, 2, 3, 0, 5, 5, 0]

#: Lines that plain PyTorch refuses for their data, or for a write to what autograd has saved.
FAILURES = [
    "{a}.index_select({d}, torch.tensor([0, {n}]))",
    "{a}.gather({d}, ({c} > 0.3).long() * {n})",
    "{a}.scatter_add({d}, -({c} > 0.3).long(), {c})",
    "{a}[{before}labels * {n}]",
    "F.embedding(labels, {a})",
    "F.cross_entropy({a}, labels)",
    "torch.autograd.grad(F.nll_loss(h, labels + 3), h)[0]",
    "F.one_hot(labels, 2)",
    "F.binary_cross_entropy({a}, {c}.detach().sigmoid())",
    "torch.linalg.cholesky(-{a}.mT @ {a})",
    "({a} > 0.3).long() // ({c} > 0.3).long()",
    "torch.autograd.grad([w := {a}.tanh(), w.detach().mul_(2)][0].sum(), {a})[0]",
    "torch.autograd.grad([w := {a}.tanh(), torch._foreach_mul_([w.detach()], 2)][0].sum(), {a})[0]",
]
ERRORS = (RuntimeError, IndexError, ValueError, ZeroDivisionError)


@dataclass(frozen=True)
class Traits:
    """How the inputs of one seed differ from the usual."""

    is_permuted: bool
    has_equal_batches: bool
    is_finite: bool

    @staticmethod
    def of(seed):
        chance = random.Random(seed).random
        return Traits(chance() < 0.4, chance() < 0.4, chance() < 0.8)


def _permuted(tensor):
    """The same values, with the dimensions in a random order in memory."""
    order = torch.randperm(tensor.dim(), device="cpu").tolist()
    return torch.empty_permuted(tensor.shape, order, dtype=tensor.dtype).copy_(tensor)


def make_inputs(seed, rows):
    """The tensors that a program starts from. `other` is a second batch."""
    torch.manual_seed(seed)
    traits = Traits.of(seed)
    inputs = {
        "x": torch.randn(rows, 4, 2),
        "y": torch.randn(rows, 4),
        "time_major": torch.randn(3, rows, 4),
        "other": torch.randn(4, rows if traits.has_equal_batches else rows + 2).T,
        "labels": torch.randint(3, (rows,)) - 1,
        "weight": torch.randn(4, 4).div(2),
        "bias": torch.randn(4),
        "state": torch.randn(3, 4),
        "mean": torch.zeros(4),
        "variance": torch.ones(4),
    }
    if not traits.is_finite:
        inputs["x"][-1, 0, 0] = (torch.inf, -torch.inf, torch.nan)[seed % 3]
    if traits.is_permuted:
        inputs = {name: _permuted(tensor) for name, tensor in inputs.items()}
    for name in ("weight", "bias", "x")[: 3 - seed % 2]:
        inputs[name].requires_grad_()
    if seed % 3 == 0:
        inputs["weight"].grad = torch.randn_like(inputs["weight"])
    return inputs


def strides_of(tensor):
    """Those that place an element. PyTorch's own kernels disagree on the others."""
    pairs = zip(tensor.shape, tensor.stride(), strict=True)
    return tuple(stride if size > 1 and tensor.numel() else None for size, stride in pairs)


def _namespace(inputs):
    sums = {"halves": [], "exact": []}
    return {"torch": torch, "F": F, "wb": wb, "strides_of": strides_of, **sums, **inputs}


def execute(source, inputs):
    """Runs a program, and returns what it names `result`."""
    names = _namespace(inputs)
    exec(source, names)
    return names["result"]


def _overlaps_itself(tensor):
    reach = 0
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride <= reach:
            return True
        reach += (size - 1) * stride
    return False


def _broadcasts(a, b):
    return all(m == n or 1 in (m, n) for m, n in zip(a.shape[::-1], b.shape[::-1], strict=False))


def last_offset(sizes, strides):
    return sum(max(size - 1, 0) * stride for size, stride in zip(sizes, strides, strict=True))


class _Writer:
    """Writes one program, and runs it as it goes."""

    def __init__(self, seed, rows, attempt, shares):
        self.random = random.Random(f"{seed} {attempt}")
        self.is_finite = Traits.of(seed).is_finite
        self.shares = [*shares, 0 if self.is_finite else 4]
        self.most_elements = 100 * (rows + 2)
        self.names = _namespace(make_inputs(seed, rows))
        self.tensors = ["state", "bias", "weight", "other", "time_major", "y", "x"]
        self.lines = []

    def attempt(self, line):
        try:
            exec(line, self.names)
        except ERRORS:
            return False
        self.lines.append(line)
        return True

    def pick(self, test=lambda _: True):
        """The name of a tensor that passes the test, more often a recent one."""
        names = [name for name in self.tensors if test(self.names[name])]
        weights = [1.25**place for place in range(len(names))]
        return self.random.choices(names, weights)[0] if names else "weight"

    def partner(self, target, test, writes):
        name = self.pick(test)
        # PyTorch leaves a write undefined if its operands overlap its target.
        shared = self.names[name].untyped_storage() is target.untyped_storage()
        return f"{name}.clone()" if writes and shared else name

    def reshaped(self, count):
        shape = []
        for _ in range(self.random.randint(0, 2)):
            shape.append(self.random.choice([k for k in range(1, 9) if count % k == 0]))
            count //= shape[-1]
        return self.random.sample([*shape, count], len(shape) + 1)

    def strided(self, tensor):
        """Some of the tensor's dimensions, in another order, and perhaps a step on."""
        dims = self.random.sample(range(tensor.dim()), self.random.randint(0, tensor.dim()))
        sizes = [self.random.choice([tensor.size(d), tensor.size(d) // 2]) for d in dims]
        strides = [tensor.stride(d) for d in dims]
        # What lies past a result's last element is up to its kernel, so the step stays short of it.
        has_room = last_offset(sizes, strides) < last_offset(tensor.shape, tensor.stride())
        offset = tensor.storage_offset() + self.random.choice([0, 0, int(has_room)])
        return f"{sizes}, {strides}, {offset}"

    def blanks(self, writes):
        name = self.pick(lambda t: not (writes and _overlaps_itself(t)))
        a, number = self.names[name], self.random.randrange
        shape = list(a.shape)
        d, e = number(max(a.dim(), 1)), number(max(a.dim(), 1))
        n = shape[d] if shape else 1
        i = number(max(n, 1))
        return {
            "a": name,
            "b": self.partner(a, lambda t: _broadcasts(a, t), writes),
            "c": self.partner(a, lambda t: t.shape == a.shape, writes),
            "m": self.pick(lambda t: t.shape[-2:-1] == a.shape[-1:]),
            "d": d,
            "e": e,
            "n": n,
            "i": i,
            "j": number(i, max(n, 1)) + 1,
            "k": number(1, 3),
            "before": ":, " * d,
            "shape": shape,
            "along": [n if dim == d else 1 for dim in range(a.dim())],
            "repeats": [2 if dim == d else 1 for dim in range(a.dim())],
            "expanded": [*shape[:d], 2, *shape[d:]],
            "reshaped": self.reshaped(a.numel()),
            "strided": self.strided(a),
            "order": self.random.sample(range(a.dim()), a.dim()),
            "half": self.random.choice(["torch.float16", "torch.bfloat16"]),
        }

    def is_tame(self, tensor):
        """Small, and with numbers of a size at which rounding stays far below the tolerance."""
        fits = tensor.numel() <= self.most_elements and tensor.dim() <= 5
        values = tensor.detach() if self.is_finite else tensor.detach().nan_to_num(0, 0, 0)
        return fits and bool((values.abs() < 30).all())

    def add_line(self):
        family = self.random.choices([*FAMILIES, NOT_FINITE], self.shares)[0]
        template = self.random.choice(family)
        if family is HALF_SUMS:
            self.attempt(_HALF_SUM.replace("SUM", template).format(**self.blanks(writes=False)))
            return
        for _ in range(4):
            line = template.format(**self.blanks(writes="_(" in template or family is WRITES))
            name = f"v{len(self.lines)}"
            if self.attempt(line if family is WRITES else f"{name} = {line}"):
                if family is not WRITES and self.is_tame(self.names[name]):
                    self.tensors.append(name)
                return

    def failing_line(self):
        """A line that plain PyTorch refuses, for its data or its shapes. Its value is used."""
        first = self.random.choice([FAILURES, VIEWS, MOVEMENT, REDUCTIONS, LAYERS])
        for family in itertools.chain([first] * 30, itertools.repeat(FAILURES)):
            line = f"failed = {self.random.choice(family).format(**self.blanks(writes=False))}"
            if not self.attempt(line):
                return line
            self.lines.pop()

    def add_gradients(self, ending):
        """A loss of those tensors whose history no write has spoilt, and then `ending`."""
        terms = []
        for name in {self.pick(lambda t: t.requires_grad): None for _ in range(4)}:
            term = f"{name}.sin().sum() / {max(self.names[name].numel(), 1)}"
            if self.attempt(f"torch.autograd.grad({term}, [weight, bias], {_LENIENT})"):
                self.lines.pop()
                terms.append(term)
        return self.attempt("loss = " + " + ".join([*terms, "bias.sum()"])) and self.attempt(ending)


_HALF_SUM = (
    "p = {a}.detach().sin().add(1.5).to({half}).requires_grad_(); total = SUM; "
    "halves += [total.detach(), *torch.autograd.grad(total, p, torch.ones_like(total))]; "
    "p = p.detach().double().requires_grad_(); total = SUM; "
    "exact += [total.detach(), *torch.autograd.grad(total, p, torch.ones_like(total))]"
)
_LENIENT = "retain_graph=True, allow_unused=True"
FIRST_ORDER = "loss.backward(retain_graph=True)"
SECOND_ORDER = (
    "grads = torch.autograd.grad(loss, [weight, bias], create_graph=True, materialize_grads=True)\n"
    "(loss + sum(g.square().sum() for g in grads)).backward(retain_graph=True)"
)


def _draft(writer, fails):
    writer.attempt("wb.split((x, y, labels)), wb.split(time_major, 1), wb.split(other)")
    writer.attempt("h = F.linear(y, weight, bias)")
    writer.tensors.append("h")
    for _ in range(writer.random.choice([1, 1, 2])):
        for _ in range(writer.random.randint(3, 16)):
            writer.add_line()
        writer.add_gradients(writer.random.choice([FIRST_ORDER, SECOND_ORDER]))
    kept = {f"{writer.pick()}.data" for _ in range(writer.random.randint(0, 3))}
    values = ["loss", *sorted(kept)]
    if fails:
        writer.lines.append(writer.failing_line())
        values.append("failed.data")
    strides = ", ".join(f"{name}=strides_of({name})" for name in writer.tensors)
    sums = "halves=halves, exact=exact"
    ending = f"result = dict(values=[{', '.join(values)}], {sums}, strides=dict({strides}))"
    return "\n".join([*writer.lines, ending])


def write_program(seed, rows, shares=SHARES, *, fails=False):
    """The source of a program that runs in plain PyTorch on `make_inputs(seed, rows)`.

    If it `fails`, it runs up to the line that assigns `failed`.
    """
    for attempt in range(100):
        # A line that was refused may have had an effect first, so the rest is run afresh.
        try:
            source = _draft(_Writer(seed, rows, attempt, shares), fails)
            names = _namespace(make_inputs(seed, rows))
            exec(source.partition("failed = ")[0], names)
            loss = names["loss"]
        except (*ERRORS, NameError, KeyError):
            continue
        if cuda_mock.is_active or loss.isfinite() or not Traits.of(seed).is_finite:
            return source
    raise AssertionError(f"seed {seed} gives no program")
