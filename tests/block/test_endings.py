"""However a block ends, it ends whole, and the next one works."""

import concurrent.futures
import contextlib
import gc
import itertools
import sys

import pytest
import torch
from torch import nn
from torch.overrides import BaseTorchFunctionMode
from torch.utils import _python_dispatch

import wholebatch as wb
from support import assert_same, snapshot


def global_state():
    return (
        torch.overrides._get_current_function_mode_stack(),
        _python_dispatch._get_current_dispatch_mode_stack(),
        _python_dispatch.is_in_torch_dispatch_mode(),
        torch._dynamo.eval_frame._stance,
    )


def assert_a_block_works():
    with wb.budget(micro_batch=2):
        total = wb.split(torch.ones(5)).sum()
    assert_same(snapshot(total=total), {"total": torch.tensor(5.0)}, tolerance=0)


@pytest.fixture(autouse=True)
def leaves_nothing_behind():
    before = global_state()
    yield
    assert_a_block_works()
    assert global_state() == before


def in_another_thread(function, *args):
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *args).result()


def suspended(total):
    """A generator that has stopped inside a block, which adds 4 to `total`."""

    def steps():
        with wb.budget(micro_batch=2):
            total.add_(wb.split(torch.ones(4)).sum())
            yield

    generator = steps()
    next(generator)
    return generator


# Threads and generators


@pytest.mark.parametrize(("end", "expected"), [(list, 4), (lambda steps: steps.close(), 0)])
def test_a_block_can_end_on_another_thread(end, expected):
    total = torch.zeros(())
    in_another_thread(end, suspended(total))
    assert total == expected


def test_a_block_can_end_inside_that_of_another_thread():
    total = torch.zeros(())
    steps = in_another_thread(suspended, total)
    with wb.budget(micro_batch=2):
        own = wb.split(torch.ones(3)).sum()
        list(steps)
        own = own + total
    assert own == 7


def test_blocks_of_two_threads_may_end_in_the_order_in_which_they_began():
    totals = torch.zeros(()), torch.zeros(())
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        first = suspended(totals[0])
        second = pool.submit(suspended, totals[1]).result()
        list(first)
        pool.submit(list, second).result()
    assert totals == (4, 4)


@pytest.mark.cpu
def test_a_mode_that_was_entered_later_outlives_the_block():
    steps = suspended(torch.zeros(()))
    with BaseTorchFunctionMode() as mode:
        list(steps)
        assert torch.overrides._get_current_function_mode_stack() == [mode]


def test_a_block_that_was_dropped_while_open_is_undone():
    total = torch.zeros(())
    wb.budget().__enter__()
    total.add_(wb.split(torch.ones(4)).sum())
    gc.collect()
    assert_a_block_works()
    assert total == 0


def test_a_block_may_be_closed_by_one_of_its_own_operators():
    def close(x):
        steps.close()
        return x.clone()

    with torch.library._scoped_library("endings", "DEF") as library:
        library.define("close(Tensor x) -> Tensor")
        library.impl("close", close, "CompositeExplicitAutograd")
        total = torch.zeros(())
        steps = suspended(total)
        torch.ops.endings.close(torch.ones(2))
    assert total == 0


# Ctrl-C


@contextlib.contextmanager
def interrupted(events):
    """Raises KeyboardInterrupt at the nth place where Python looks for signals."""
    seen = itertools.count()
    raised = []

    def profile(frame, event, _arg):
        is_own = frame.f_globals["__name__"].startswith("wholebatch.")
        # Python drops what a generator raises while it is being freed.
        is_generator = frame.f_code.co_flags & 0x20
        if is_own and not is_generator and event in ("call", "c_return") and next(seen) == events:
            raised.append(frame.f_code.co_qualname)
            raise KeyboardInterrupt

    sys.setprofile(profile)
    try:
        yield raised
    finally:
        sys.setprofile(None)


@pytest.mark.parametrize("fails", [False, True])
def test_ctrl_c_at_any_point_leaves_all_or_nothing(fails):
    assert_a_block_works()
    before, block, x, places = global_state(), wb.budget(micro_batch=2), torch.ones(4), set()
    for events in itertools.count():
        module = nn.Module()
        module.register_buffer("rebound", torch.zeros(()))
        written = torch.zeros(())
        with interrupted(events) as raised, contextlib.suppress(KeyboardInterrupt, KeyError), block:
            module.rebound = wb.split(x).sum()
            written.add_(module.rebound)
            if fails:
                raise KeyError
        assert global_state() == before, raised
        assert written == module.rebound and written.item() in ((0,) if fails else (0, 4)), raised
        if not raised:
            break
        places.update(raised)
    assert {"budget.__enter__", "budget.__exit__"} <= places


# Refusals


def refused_read(x):
    return (wb.split(x).expand(-1, 500) * 2).tolist()


def refused_allocation(x):
    return torch.randn(1 << 20, device=x.device)


# A GPU's allocator cannot refuse, so there the block goes on and fails at its end.
@pytest.mark.parametrize(
    "refused", [refused_read, pytest.param(refused_allocation, marks=pytest.mark.cpu)]
)
@pytest.mark.parametrize("then", [None, NameError])
@pytest.mark.parametrize("run", [wb.plan, lambda f, x, memory: wb.wrap(f, memory)(x)])
def test_a_refusal_that_is_caught_still_ends_the_block(refused, then, run, device):
    model, caught = nn.Linear(1, 1).to(device), []

    def step(x):
        model(x).sum().backward()
        try:
            refused(x)
        except RuntimeError as error:
            caught.append(error)
        if then is not None:
            raise then

    before = snapshot(model=model)
    with pytest.raises(wb.BudgetError) as ending:
        run(step, torch.ones(4000, 1, device=device), memory="1MiB")
    assert ending.value.needed_bytes == caught[0].needed_bytes > 1 << 20
    assert then is None or isinstance(ending.value.__context__, then)
    assert_same(snapshot(model=model), before, tolerance=0)


def test_ctrl_c_after_a_refusal_stays_ctrl_c():
    with pytest.raises(KeyboardInterrupt), wb.budget("1MiB"):
        with contextlib.suppress(wb.BudgetError):
            refused_read(torch.ones(4000, 1))
        raise KeyboardInterrupt


def test_a_refusal_that_a_kernel_rewords_is_still_one():
    def spread(x):
        try:
            return x.repeat(1 << 20)
        except RuntimeError:
            raise ValueError("no luck") from None

    with torch.library._scoped_library("endings", "DEF") as library:
        library.define("spread(Tensor x) -> Tensor")
        library.impl("spread", spread, "CompositeExplicitAutograd")
        with pytest.raises(wb.BudgetError, match="endings::spread") as ending, wb.budget("1MiB"):
            torch.ops.endings.spread(torch.ones(2))
    assert ending.value.needed_bytes > 8 << 20


def test_an_operator_whose_shapes_depend_on_data_is_refused_as_too_large():
    x = torch.ones(128, 60, 1)
    with pytest.raises(wb.BudgetError) as ending, wb.budget("1MiB"):
        (wb.split(x).expand(-1, -1, 64) * 2).unique(dim=0)
    assert "meta" not in str(ending.value)


def test_a_wrong_shape_is_named_even_if_the_operands_do_not_fit():
    with pytest.raises(RuntimeError, match=r"4000.*500.*3") as ending, wb.budget("1MiB"):
        (wb.split(torch.ones(4000, 1)).expand(-1, 500) * 2) @ torch.ones(3, 3)
    assert not isinstance(ending.value, wb.BudgetError)
