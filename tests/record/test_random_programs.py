"""Random programs give what plain PyTorch gives. `--programs N` runs more of them."""

import pytest
import torch

import wholebatch as wb
from programs import ERRORS, SHARES_WITH_DRAWS, execute, make_inputs, strides_of, write_program
from support import assert_same, named_leaves, random_plans, snapshot

pytestmark = [pytest.mark.usefixtures("float64"), pytest.mark.filterwarnings("ignore")]

#: Tens of operators in a row, differentiated twice, each of which may magnify rounding a little.
TOLERANCE = 1e-8
#: One sum in half precision and its gradient, in units of the last place of the largest element.
HALF_TOLERANCE = 8
#: Several equal another size of the inputs, so that the batch cannot be told by its size.
ROWS = (2, 3, 4, 5, 6, 8, 7, 1, 4, 12, 5)


def pytest_generate_tests(metafunc):
    first, count = (metafunc.config.getoption(name) for name in ("--first-program", "--programs"))
    share = 1 if metafunc.function.__name__.startswith("test_any_") else 4
    metafunc.parametrize("seed", range(first, first + count // share))


def outcome(source, inputs, **options):
    with wb.budget(**options) as run:
        result = wb.keep(execute(source, inputs))
    leaves = named_leaves({"result": result, "inputs": inputs}, "")
    strides = {path: strides_of(leaf) for path, leaf in leaves if isinstance(leaf, torch.Tensor)}
    return snapshot(result=result, inputs=inputs, strides=strides), run.report


def assert_same_outcome(actual, expected):
    """Values, NaNs and infinities, and strides both inside the block and after it."""
    assert actual.keys() == expected.keys()
    for path, wanted in expected.items():
        if not path.startswith("result.halves"):
            assert_same({path: actual[path]}, {path: wanted}, TOLERANCE)
            continue
        tolerance = HALF_TOLERANCE * torch.finfo(wanted.dtype).eps
        try:
            assert_same({path: actual[path]}, {path: wanted}, tolerance)
        except AssertionError:  # PyTorch's own log_softmax can be that far from the exact result.
            exact = expected[path.replace("halves", "exact")].to(wanted.dtype)
            assert_same({path: actual[path]}, {path: exact}, tolerance)


def test_any_micro_batch_gives_the_plain_result(seed):
    rows = ROWS[seed % len(ROWS)]
    source = write_program(seed, rows)
    print(source)
    expected, _ = outcome(source, make_inputs(seed, rows), enabled=False)
    for micro_batch in (1, 3, None):
        actual, _ = outcome(source, make_inputs(seed, rows), micro_batch=micro_batch)
        assert_same_outcome(actual, expected)


def test_any_axes_and_nesting_give_the_plain_result(seed, tmp_path):
    rows = ROWS[seed % len(ROWS)]
    source = write_program(seed, rows)
    print(source)
    expected, _ = outcome(source, make_inputs(seed, rows), enabled=False)
    for trial, spill in enumerate((None, tmp_path)):
        with random_plans(2 * seed + trial):
            actual, _ = outcome(source, make_inputs(seed, rows), spill=spill)
        assert_same_outcome(actual, expected)


def test_an_exception_undoes_a_program(seed):
    source = write_program(seed, rows=6)
    print(source)
    inputs = make_inputs(seed, rows=6)
    before = snapshot(inputs=inputs)
    with pytest.raises(KeyboardInterrupt):
        outcome(f"{source}\nraise KeyboardInterrupt", inputs, micro_batch=4)
    assert_same(snapshot(inputs=inputs), before, tolerance=0)


@pytest.mark.cpu
def test_a_program_raises_what_plain_pytorch_raises_and_is_undone(seed):
    rows = ROWS[seed % len(ROWS)]
    source = write_program(seed, rows, fails=True)
    print(source)
    with pytest.raises(ERRORS) as plain:
        outcome(source, make_inputs(seed, rows), enabled=False)
    for micro_batch in (2, None):
        inputs = make_inputs(seed, rows)
        before = snapshot(inputs=inputs)
        with pytest.raises(plain.type) as raised:
            outcome(source, inputs, micro_batch=micro_batch)
        assert raised.type is plain.type
        assert_same(snapshot(inputs=inputs), before, tolerance=0)


def test_draws_are_those_of_pytorch_or_else_the_same_in_any_plan(seed):
    rows = ROWS[seed % len(ROWS)]
    source = write_program(seed, rows, SHARES_WITH_DRAWS)
    print(source)
    for first, second in [({"enabled": False}, {"random": "torch"}), ({}, {})]:
        expected, _ = outcome(source, make_inputs(seed, rows), **first)
        actual, _ = outcome(source, make_inputs(seed, rows), micro_batch=2, **second)
        assert_same_outcome(actual, expected)
    with random_plans(seed):
        actual, _ = outcome(source, make_inputs(seed, rows))
    assert_same_outcome(actual, expected)


def test_the_tightest_budget_gives_the_plain_result_and_tighter_ones_change_nothing(seed, tmp_path):
    rows = 1001 + seed % 4
    source = write_program(seed, rows)
    print(source)
    expected, _ = outcome(source, make_inputs(seed, rows), enabled=False)
    inputs, memory = make_inputs(seed, rows), 20_000
    before = snapshot(inputs=inputs)
    while True:
        try:
            actual, report = outcome(
                source, inputs, memory=memory, spill=tmp_path if seed % 2 else None
            )
            break
        except wb.BudgetError as error:
            assert error.needed_bytes > memory
            memory = max(error.needed_bytes, memory * 5 // 4)
        assert_same(snapshot(inputs=inputs), before, tolerance=0)
        inputs = make_inputs(seed, rows)
    assert_same_outcome(actual, expected)
    assert report.peak_bytes <= memory
