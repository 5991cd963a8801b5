"""Runs a step as plain PyTorch and inside a block, from the same state, and compares the two."""

import contextlib
import copy
import itertools
from collections.abc import Mapping
from unittest import mock

import pytest
import torch

import cuda_mock
import wholebatch as wb
from wholebatch import _C
from wholebatch._host_versions import require

#: What the order of floating-point sums may change, as a share of a tensor's largest element.
TOLERANCE = {torch.float64: 1e-10, torch.float32: 2e-5}


def named_leaves(tree, path):
    """The leaves of a tree by path. A module's are its parameters, their gradients and buffers."""
    if isinstance(tree, torch.nn.Module):
        tree = dict(tree.named_parameters()) | dict(tree.named_buffers())
    if isinstance(tree, tuple | list):
        tree = dict(enumerate(tree))
    if isinstance(tree, Mapping):
        for key, child in tree.items():
            yield from named_leaves(child, f"{path}.{key}")
        return
    yield path, tree
    if isinstance(tree, torch.Tensor) and tree.is_leaf and tree.requires_grad:
        yield f"{path}.grad", tree.grad


def snapshot(**trees):
    """Copies of all that the trees hold."""
    return {
        path: leaf.detach().clone() if isinstance(leaf, torch.Tensor) else leaf
        for name, tree in trees.items()
        for path, leaf in named_leaves(tree, name)
    }


def assert_same(actual, expected, tolerance=None):
    """Compares two snapshots. A tolerance of 0 asks for the same numbers.

    Under the CUDA mock there are no numbers, and it compares shapes, dtypes and devices.
    """
    assert actual.keys() == expected.keys()
    for path, wanted in expected.items():
        found = actual[path]
        assert (found is None) == (wanted is None), f"{path} is None on one side only"
        if cuda_mock.is_active:
            assert _form_of(found) == _form_of(wanted), path
            continue
        if isinstance(wanted, float):
            found, wanted = (
                torch.tensor(x, dtype=torch.get_default_dtype()) for x in (found, wanted)
            )
        if isinstance(wanted, torch.Tensor):
            _assert_close(found, wanted, tolerance, path)
        else:
            assert found == wanted, path


def _form_of(leaf):
    is_tensor = isinstance(leaf, torch.Tensor)
    return (leaf.shape, leaf.dtype, leaf.device, leaf.layout) if is_tensor else type(leaf)


def _assert_close(found, wanted, tolerance, path):
    if tolerance is None:
        tolerance = TOLERANCE.get(wanted.real.dtype if wanted.is_complex() else wanted.dtype, 0)
    assert found.layout == wanted.layout, path
    found, wanted = found.to_dense(), wanted.to_dense()
    is_rounded = tolerance and wanted.dtype != torch.bool
    finite = wanted[wanted.isfinite()] if is_rounded else wanted.new_empty(0)
    # A gradient that is zero in theory, such as a bias before BatchNorm, is all rounding noise.
    scale = max(finite.abs().max().item(), 1e-2) if finite.numel() else 0
    torch.testing.assert_close(
        found, wanted, rtol=0, atol=tolerance * scale, equal_nan=True, msg=lambda m: f"{path}: {m}"
    )


def needs(library, floor, reason):
    """Marks a test that says nothing with a release of `library` before `floor`."""
    try:
        require(library, floor=floor)
        is_older = False
    except ImportError:
        is_older = True
    return pytest.mark.skipif(is_older, reason=f"before {library} {floor}, {reason}")


def import_geometric():
    """PyTorch Geometric scripts a few classes as it loads, and newer PyTorch has no TorchScript."""
    unscripted = dict.fromkeys(("script", "_overload", "_overload_method"), lambda code: code)
    missing = {name: value for name, value in unscripted.items() if not hasattr(torch.jit, name)}
    with mock.patch.dict(vars(torch.jit), missing):
        return pytest.importorskip("torch_geometric")


def plain_peak(step, args, device):
    """How far plain PyTorch's tensors grow during the step, measured without wholebatch."""
    args = copy.deepcopy(args)
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        step(*args)
        return torch.cuda.max_memory_allocated(device) - before
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
        step(*args)
    changes = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    changes.sort(key=lambda event: event.start_ns())
    return max(itertools.accumulate(event.nbytes() for event in changes))


@contextlib.contextmanager
def random_plans(seed):
    """Has the planner draw its axes, nesting, recomputation and micro-batches from a seed."""
    _C.set_trial(seed + 1)
    try:
        yield
    finally:
        _C.set_trial()


@contextlib.contextmanager
def requests_to_compile():
    """Yields a mock that is called by each block with `compile=True`. Nothing is compiled."""
    with mock.patch("wholebatch._inductor.works", return_value=False) as works:
        yield works


def run_step(step, *args, seed=0, **options):
    """Runs `step` in a block on copies of `args`. Returns a snapshot of all, and the report."""
    args = copy.deepcopy(args)
    torch.manual_seed(seed)
    with wb.budget(**options) as run:
        result = wb.keep(step(*args))
    return snapshot(result=result, args=args), run.report


def assert_exact(step, *args, tolerance=None, **options):
    """Checks that `step(*args)`, which calls `split` itself, is the same with and without a block.

    Compares what it returns and the tensors and modules among `args`: values, raw gradients, which
    of those are None, and buffers. `options` are those of `budget`. Returns the report.
    """
    expected, _ = run_step(step, *args, enabled=False)
    actual, report = run_step(step, *args, **options)
    assert_same(actual, expected, tolerance)
    return report
