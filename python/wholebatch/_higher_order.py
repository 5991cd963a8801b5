"""PyTorch's higher-order operators, as the ordinary operators that they stand for.

These run above autograd, so the engine records their operators and those of their gradients.
A block compiles nothing, so they arrive with the user's own functions, closures and all.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C import _functorch
from torch._ops import HigherOrderOperator
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.nn.attention.flex_attention import _vmap_for_bhqkv, noop_mask
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import _disable_current_modes

from ._extension import _C
from ._trees import tensors

Function = Callable[..., Any]

_UNKNOWN = (
    "wholebatch: the higher-order operator {name} cannot be recorded in a block. Write it with "
    "ordinary operators and Python's control flow, or call it outside the block."
)
_TWO_MASKS = (
    "wholebatch: the blocks of this BlockMask mask other positions than its mask_mod does. "
    "Compiled flex_attention follows the blocks and uncompiled flex_attention ignores them, so "
    "there is no one result to give. Put the whole pattern into mask_mod, and make the BlockMask "
    "from it with create_block_mask."
)


def run(
    engine: _C.Engine,
    mode: TorchFunctionMode,
    op: HigherOrderOperator,
    args: Sequence[Any],
    kwargs: dict[str, Any],
) -> Any:
    """`mode` is the block's, which is off while it handles a call and on for the user's code."""
    name = op.name()
    if name not in _STAND_INS:
        try:
            return op(*args, **kwargs)
        except RuntimeError as error:  # PyTorch's own speaks only of dispatch modes.
            raise NotImplementedError(_UNKNOWN.format(name=name)) from error
    if name == "flex_attention":
        # A BlockMask's small tensors are cut along other axes than the step, so they go first.
        for tensor in filter(engine.is_pending, tensors(args[4])):
            if engine.batch_dim(tensor) < 0:
                engine.settle(tensor, name)
    with mode:
        result = _STAND_INS[name](*args)  # Their keywords are only hints for the compiler.
    if name not in _EVERY_PATH:
        return result
    inputs = _differentiable_inputs(op, args)
    with mode:
        return _depending_on(result, inputs)


# Attention


def _flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Function,
    block_mask: tuple[Any, ...],
    scale: float,
    _kernel_options: object,
    score_buffers: Sequence[Any] = (),
    mask_buffers: Sequence[Any] = (),
) -> tuple[Tensor, Tensor, Tensor]:
    """The output, and each row's log-sum-exp and maximum in base 2.

    PyTorch's `math_attention` is not made for autograd: it gives NaN for masked positions.
    """
    kind, dtype = query.device.type, query.dtype
    if torch.is_autocast_enabled(kind) and dtype != torch.float64:
        dtype = torch.get_autocast_dtype(kind)
        query, key, value = (tensor.to(dtype) for tensor in (query, key, value))
    wide = torch.promote_types(dtype, torch.float32)
    if (groups := query.size(1) // key.size(1)) > 1:
        key, value = (tensor.repeat_interleave(groups, 1) for tensor in (key, value))
    with torch.autocast(kind, enabled=False):
        scores = query.to(wide) @ key.to(wide).mT * scale
        grid = [torch.arange(size, device=query.device) for size in scores.shape]
        if block_mask[-1] is noop_mask:
            mask = None
        else:
            mask = _over_grid(block_mask[-1], (), grid, mask_buffers)
            # The derivative of score_mod need not be finite where the mask hides it.
            scores = torch.where(mask, scores, scores.detach())
        _check_blocks(block_mask, mask, grid)
        scores = _over_grid(score_mod, (scores,), grid, score_buffers).to(wide)
        if mask is not None:
            scores = torch.where(mask, scores, -math.inf)
        top = scores.detach().amax(-1, keepdim=True)
        is_empty = top == -math.inf
        scores = torch.where(is_empty, 0, scores)
        output = torch.where(is_empty, 0, scores.softmax(-1).to(dtype) @ value.to(dtype))
        total = torch.where(is_empty.squeeze(-1), -math.inf, scores.logsumexp(-1))
    return _laid_out_as(query, output), total / math.log(2), top.squeeze(-1) / math.log(2)


def _laid_out_as(query: Tensor, output: Tensor) -> Tensor:
    """PyTorch orders the output's dimensions as the query's, and a `view` may count on that."""
    strides = query.stride()
    order = [*sorted(range(3), key=lambda dim: -strides[dim]), 3]
    return output.permute(order).contiguous().movedim((0, 1, 2, 3), tuple(order))


def _over_grid(
    mod: Function, scores: tuple[Tensor, ...], grid: Sequence[Tensor], buffers: Sequence[Any]
) -> Tensor:
    """Applies a function of one batch index, head, query and key to all of them."""

    def at_point(*args: Tensor) -> Any:
        with _Indexing(args[-4:], [len(axis) for axis in grid]):
            return mod(*args, *buffers)

    result: Tensor = _vmap_for_bhqkv(at_point, prefix=(0,) * len(scores))(*scores, *grid)
    return result


class _Indexing(TorchFunctionMode):
    """Indexes captured tensors under `vmap`, where Python's indexing would call `item`.

    An index that is a coordinate itself, as in `bias[b, h]`, gives a view. The engine can cut that
    along the coordinate, whereas a lookup needs its whole table.
    """

    def __init__(self, point: Sequence[Tensor], sizes: Sequence[int]) -> None:
        self._axes = list(zip(point, sizes, strict=True))

    def __torch_function__(
        self,
        func: Function,
        types: Sequence[type],
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if func is Tensor.__getitem__:
            items = pytree.tree_leaves(args[1])
            if all(isinstance(item, Tensor) or type(item) is int for item in items):
                return self._index(args[0], items)
        return func(*args, **(kwargs or {}))

    def _index(self, table: Tensor, items: list[Any]) -> Any:
        for place in reversed(range(len(items))):
            if isinstance(items[place], int):
                table = table.select(place, items.pop(place))
        for coordinate, size in self._axes:
            dim = next((dim for dim, item in enumerate(items) if item is coordinate), None)
            level = _functorch.maybe_get_level(coordinate)
            # The wrappers of vmap nest in the order of their levels.
            if dim is None or table.size(dim) < size or _functorch.maybe_get_level(table) >= level:
                continue
            if table.size(dim) > size:
                table = table.narrow(dim, 0, size)
            table = _functorch._add_batch_dim(table, dim, level)
            del items[dim]
        return torch.ops.aten.index(table, items) if items else table


def _check_blocks(block_mask: tuple[Any, ...], mask: Tensor | None, grid: Sequence[Tensor]) -> None:
    """Refuses a `BlockMask` under which PyTorch's result depends on whether it compiles."""
    lengths, lists, sizes = block_mask[:2], block_mask[2:6], block_mask[-3:-1]
    if lengths == (1, 1) or isinstance(grid[0], FakeTensor):  # No mask was given, or has no data.
        return
    rows, columns = (axis // size for axis, size in zip(grid[2:], sizes, strict=True))

    def listed(counts: Tensor, indices: Tensor) -> Tensor:
        is_used = torch.arange(indices.size(-1), device=counts.device) < counts.unsqueeze(-1)
        blocks = counts.new_zeros(*counts.shape, -(-lengths[1] // sizes[1]))
        blocks = blocks.scatter_add(-1, (indices * is_used).long(), is_used.to(counts.dtype))
        return (blocks > 0).index_select(-2, rows).index_select(-1, columns)

    if mask is None:
        mask = torch.ones((), dtype=torch.bool, device=rows.device)
    # vmap expands what does not depend on a coordinate.
    mask = mask[tuple(slice(None if stride else 1) for stride in mask.stride())]
    compiled = listed(*lists[:2]) & mask
    if lists[2] is not None:
        compiled = compiled | listed(*lists[2:])
    if (compiled != mask).any():
        raise ValueError(_TWO_MASKS)


# Control flow


def _cond(pred: Any, if_true: Function, if_false: Function, operands: Sequence[Any]) -> Any:
    if isinstance(pred, Tensor) and _functorch.is_batchedtensor(pred):
        choose = functools.partial(torch.where, pred.reshape(()).bool())
        return pytree.tree_map(choose, if_true(*operands), if_false(*operands))
    return (if_true if pred else if_false)(*operands)


def _while_loop(goes_on: Function, body: Function, start: Sequence[Any], rest: Any) -> Any:
    state = tuple(start)
    while goes_on(*pytree.tree_leaves(state), *rest):
        state = body(*pytree.tree_leaves(state), *rest)
    return state


def _map(body: Function, xs: Sequence[Tensor], rest: Sequence[Any]) -> Any:
    return _stacked([body(*step, *rest) for step in zip(*map(torch.unbind, xs), strict=True)])


def _scan(body: Function, carry: Any, xs: Sequence[Tensor], rest: Sequence[Any]) -> Any:
    if not len(xs[0]):
        raise NotImplementedError(_UNKNOWN.format(name="scan, with no steps,"))
    outputs = []
    for step in zip(*map(torch.unbind, xs), strict=True):
        carry, output = body(*pytree.tree_leaves(carry), *step, *rest)
        outputs.append(output)
    return carry, _stacked(outputs)


def _stacked(trees: Sequence[Any]) -> Any:
    return pytree.tree_map(lambda *xs: None if xs[0] is None else torch.stack(xs), *trees)


_STAND_INS: dict[str, Function] = {
    "flex_attention": _flex_attention,
    "cond": _cond,
    "while_loop": _while_loop,
    "map_impl": _map,
    "scan": _scan,
}

# Note [Paths not taken]
# PyTorch gives a gradient of zeros to a weight that only the other branch uses, or the body of a
# loop that never runs. An optimizer steps such a weight, and would skip one whose gradient is None.
# So every path is run on fake tensors, unseen by the block, to find what its closures hold.
_EVERY_PATH: dict[str, Function] = {
    "cond": lambda _, if_true, if_false, operands: (if_true(*operands), if_false(*operands))[0],
    "while_loop": lambda _, body, start, rest: body(*start, *rest),
}


class _Inputs(TorchFunctionMode):
    """Puts fake tensors in place of real ones, and collects those that would get a gradient."""

    def __init__(self, fake: FakeTensorMode) -> None:
        self._fake = fake
        self.found: dict[int, Tensor] = {}

    def __torch_function__(
        self,
        func: Function,
        types: Sequence[type],
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if isinstance(func, HigherOrderOperator) and func.name() in _STAND_INS:
            with self:
                return (_STAND_INS | _EVERY_PATH)[func.name()](*args)
        real = {id(t): t for t in tensors((args, kwargs)) if not _is_fake(t)}
        fakes = {key: self._fake.from_tensor(t, static_shapes=True) for key, t in real.items()}
        operands, named = pytree.tree_map(lambda arg: fakes.get(id(arg), arg), (args, kwargs or {}))
        result = func(*operands, **named)
        if any(True for _ in tensors(result)):
            self.found |= {key: tensor for key, tensor in real.items() if tensor.requires_grad}
        # After `buffer += 1`, a module must still hold the real one.
        return args[0] if args and result is operands[0] else result


def _is_fake(tensor: Tensor) -> bool:
    return isinstance(tensor, FakeTensor) or _functorch.is_functorch_wrapped_tensor(tensor)


def _differentiable_inputs(op: HigherOrderOperator, args: Sequence[Any]) -> list[Tensor]:
    """See Note [Paths not taken]. A transform of `torch.func` gives zeros by itself."""
    if not torch.is_grad_enabled() or _functorch.peek_interpreter_stack() is not None:
        return []
    fake = FakeTensorMode(allow_non_fake_inputs=True, shape_env=ShapeEnv())
    with _disable_current_modes(), torch.no_grad(), fake, _Inputs(fake) as inputs:
        op(*args)
    return list(inputs.found.values())


class _WithZeros(torch.autograd.Function):
    """Copies its first operand, and gives the others a gradient of zeros."""

    @staticmethod
    def forward(ctx: Any, result: Tensor, *inputs: Tensor) -> Tensor:
        ctx.forms = [(tensor.shape, tensor.dtype, tensor.device) for tensor in inputs]
        return result.clone()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, ...]:
        zeros = (torch.zeros((), dtype=t, device=d).expand(shape) for shape, t, d in ctx.forms)
        return *grads, *zeros


def _depending_on(result: Any, inputs: Sequence[Tensor]) -> Any:
    if not inputs:
        return pytree.tree_map_only(Tensor, torch.clone, result)
    return pytree.tree_map_only(Tensor, lambda tensor: _WithZeros.apply(tensor, *inputs), result)
