"""The leak finder names the holder of each leak in time, and is silent on what has a bound."""

import collections
import doctest
import gc
import linecache
import os
import subprocess
import sys
import threading
import warnings
import weakref

import pytest
import torch
from torch import nn

import leaks
import wholebatch as wb
from wholebatch._watch import watcher as watcher_module
from wholebatch._watch.roots import Roots


def steps_of(watcher, count):
    for step in range(1, count + 1):
        yield step
        watcher.step()


def watched(program, count):
    """The findings, and the text of each warning."""
    with warnings.catch_warnings(record=True, action="always") as caught, wb.watch() as watcher:
        program(steps_of(watcher, count))
    return watcher.findings, [str(warning.message) for warning in caught]


@pytest.fixture(autouse=True)
def no_nvml_check(monkeypatch):
    """Importing Lightning sets this, and without a GPU each step of Adam then leaves garbage."""
    monkeypatch.delenv("PYTORCH_NVML_BASED_CUDA_CHECK", raising=False)


@pytest.fixture(scope="module", autouse=True)
def quick_collections():
    """Some searches run the collector, which can leave out all that earlier tests imported."""
    gc.freeze()
    yield
    gc.unfreeze()


def each_of(programs, slow):
    marks = {program: [pytest.mark.slow] * (program.__name__ in slow) for program in programs}
    return pytest.mark.parametrize("program", [pytest.param(p, marks=marks[p]) for p in programs])


@each_of(
    leaks.LEAKS,
    slow={
        "cycles_of_models_that_are_gone",
        "cycles_with_the_collector_off",
        "mappings_that_are_never_closed",
        "state_in_an_attribute",
        "tensors_that_only_native_code_holds",
    },
)
def test_a_leak_is_found_within_20_steps_with_its_holder(program):
    kind, holder, bytes_per_step = leaks.LEAKS[program]
    if kind == "native" and sys.platform != "linux":
        pytest.skip("needs glibc and /proc")
    findings, messages = watched(program, 20)
    assert [(finding.kind, finding.holder) for finding in findings] == [(kind, holder)]
    (finding,) = findings
    assert messages == [f"wholebatch: {finding}"]
    assert finding.device == "cpu"
    if bytes_per_step is not None:
        assert finding.bytes_per_step == pytest.approx(bytes_per_step, rel=0.3)
    if kind not in ("objects", "garbage", "native") and "share_memory" not in program.__name__:
        file, _, line = finding.where.rpartition(":")
        assert "# made" in linecache.getline(file, int(line)), finding.where


@each_of(
    leaks.CLEAN,
    slow={
        "blocks_on_varying_lengths",
        "cycles_that_the_collector_frees",
        "truncated_backpropagation",
    },
)
def test_what_has_a_bound_runs_200_steps_with_no_finding(program):
    assert watched(program, 200) == ([], [])


@pytest.mark.parametrize("program", [leaks.list_of_outputs, leaks.running_loss])
def test_a_leak_that_goes_on_is_warned_of_once_and_stays_found(program):
    findings, messages = watched(program, 200)
    assert (len(findings), len(messages), findings[0].step) == (1, 1, 19)


def test_a_second_leak_that_starts_late_is_found_as_fast_as_the_first():
    def program(steps):
        weight, outputs, total = nn.Linear(1, 1), [], 0
        for step in steps:
            outputs.append(torch.ones(8))
            total += weight(torch.ones(1)) if step > 100 else 0

    findings, _ = watched(program, 120)
    assert [finding.holder for finding in findings] == ["outputs", "total"]


def test_a_leak_at_every_tenth_step_is_found_later():
    def program(steps):
        scores = []
        for step in steps:
            x = torch.ones(1 + step * 37 % 101)
            scores += [x.sum()] if step % 10 == 0 else []

    assert [finding.holder for finding in watched(program, 200)[0]] == ["scores"]


def test_a_finding_is_taken_back_once_its_holder_stops_growing():
    def program(steps):
        cache = []
        for step in steps:
            cache += [torch.ones(8) for _ in range(step <= 30)]

    findings, messages = watched(program, 100)
    assert (findings, len(messages)) == ([], 1)


def test_a_bound_that_memory_cannot_meet_is_a_leak():
    def program(steps):
        recent = collections.deque(maxlen=10**6)
        for _ in steps:
            recent.append(torch.empty(size, dtype=torch.uint8))  # Never touched.

    with wb.budget() as run:
        wb.split(torch.ones(2)).sum()
    size = run.report.budget_bytes // 25
    (finding,), _ = watched(program, 20)
    assert finding.holder == "recent"
    assert 15 < finding.steps_left < 60


def test_tensors_are_found_on_the_device(device):
    def program(steps):
        outputs = []
        for _ in steps:
            outputs.append(torch.ones(1 << 16, device=device))

    (finding,), _ = watched(program, 20)
    assert (finding.holder, torch.device(finding.device).type) == ("outputs", device.type)
    assert finding.bytes_per_step == pytest.approx(1 << 18, rel=0.01)


def test_a_watched_object_is_named_before_its_aliases():
    trainer = nn.Module()
    trainer.outputs = []
    with wb.watch(trainer.outputs) as watcher, pytest.warns(match="trainer.outputs grows") as seen:
        for _ in range(20):
            trainer.outputs.append(torch.ones(8))
            watcher.step()
    assert seen[0].filename == __file__


def censuses_of(program, count, **environment):
    # A wrapper of `Roots.gather` would make the roots hold themselves, so this counts `callers`.
    script = f"""if True:
        import leaks
        from test_watch import watched
        from unittest.mock import Mock
        from wholebatch._watch import roots

        leaks.{program.__name__}(range(20))
        roots.callers = census = Mock(wraps=roots.callers)
        watched(leaks.{program.__name__}, {count})
        print(census.call_count)
    """
    command, folder = [sys.executable, "-c", script], os.path.dirname(leaks.__file__)
    return int(subprocess.check_output(command, cwd=folder, env=os.environ | environment))


def test_flat_memory_starts_no_search_and_long_growth_starts_few():
    # glibc counts what its thread cache holds as in use, so the heap rises while that fills.
    no_cache = "glibc.malloc.tcache_count=0"
    assert censuses_of(leaks.adam_with_logging, 200, GLIBC_TUNABLES=no_cache) == 0
    assert 3 <= censuses_of(leaks.bounded_deque, 500) <= 24


def test_a_search_keeps_nothing_alive_and_changes_no_result():
    def program(steps):
        torch.manual_seed(0)
        (model, optimizer), outputs = leaks.setup(), []
        for _ in steps:
            x = leaks.batch()
            gone = weakref.ref(x)
            leaks.update(optimizer, model(x).sum())
            outputs.append(model[0].weight.detach().clone())
            next(steps, None)
            del x
            assert gone() is None
        results.append(torch.stack(outputs))

    results = []
    assert watched(program, 60)[0]
    program(iter(range(60)))
    assert torch.equal(*results)


def test_watches_nest_and_work_inside_a_block():
    model, outputs = nn.Linear(4, 4), []
    with wb.watch() as outer, wb.watch() as inner, pytest.warns(match="outputs grows"):
        for _ in range(20):
            with wb.budget("4MiB", micro_batch=2):
                output = model(wb.split(torch.ones(4, 4)))
                inner.step()
                output.sum().backward()
            outputs.append(output.detach())
            outer.step()
    assert [f.holder for f in outer.findings + inner.findings] == ["outputs", "outputs"]


def test_a_watch_that_is_older_than_the_first_block_counts_its_tensors():
    script = """if True:
        import torch, wholebatch as wb
        with wb.watch() as watcher:
            with wb.budget("8MiB"):
                kept = wb.keep(wb.split(torch.ones(4, 1)).repeat(1, 1 << 16))
            watcher.step()
        assert kept.nbytes <= watcher._curve[-1][1] < 2 * kept.nbytes, watcher._curve
    """
    subprocess.run([sys.executable, "-c", script], check=True)


def test_busy_threads_do_not_upset_a_search():
    def train():
        model, optimizer = leaks.setup()
        while not stop.wait(1e-3):
            leaks.update(optimizer, model(leaks.batch()).sum())

    stop, threads = threading.Event(), [threading.Thread(target=train) for _ in range(2)]
    for thread in threads:
        thread.start()
    try:
        findings, _ = watched(leaks.list_of_outputs, 45)
    finally:
        stop.set()
        for thread in threads:
            thread.join()
    assert [finding.holder for finding in findings] == ["outputs"]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.parametrize("is_leaking", [False, True])
def test_loader_workers_fork_at_any_point(is_leaking):
    def program(steps):
        data, kept = torch.utils.data.TensorDataset(torch.ones(12 * 64, 16)), []
        loader = torch.utils.data.DataLoader(
            data, 64, num_workers=1, multiprocessing_context="fork"
        )
        for _ in range(3):
            for (x,), _ in zip(loader, steps, strict=False):
                kept += [x] * is_leaking

    assert [finding.holder for finding in watched(program, 36)[0]] == ["kept"] * is_leaking


@pytest.mark.slow
def test_a_script_without_source_may_end_in_mid_search():
    script = """if True:
        import threading, torch, wholebatch as wb
        watcher, outputs = wb.watch().__enter__(), []
        for _ in range(22):
            outputs.append(torch.ones(8))
            watcher.step()
    """
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "outputs grows by" in done.stderr and "made at <string>:5" in done.stderr


def test_it_draws_its_curve_during_and_after_a_long_run(tmp_path):
    pytest.importorskip("matplotlib")
    with wb.watch() as watcher:
        kept = torch.ones(1 << 18)
        for _ in range(5000):
            watcher.step()
        watcher.plot(tmp_path / "during.png")
    watcher.plot(tmp_path / "after.svg")
    assert (tmp_path / "during.png").read_bytes().startswith(b"\x89PNG")
    assert "CPU tensors" in (tmp_path / "after.svg").read_text()
    assert watcher._curve[-1][:2] == [5000, kept.nbytes] and len(watcher._curve) <= 2048


def test_ctrl_c_in_a_census_leaves_a_watch_that_works(monkeypatch):
    def interrupted(_):
        monkeypatch.undo()
        raise KeyboardInterrupt

    monkeypatch.setattr(Roots, "gather", interrupted)
    outputs, interruptions = [], 0
    with wb.watch() as watcher, pytest.warns(match="outputs grows"):
        for _ in range(25):
            outputs.append(torch.ones(8))
            try:
                watcher.step()
            except KeyboardInterrupt:
                interruptions += 1
    assert (interruptions, len(watcher.findings), gc.isenabled()) == (1, 1, True)


def test_misuse_is_named():
    watcher = wb.watch()
    with pytest.raises(RuntimeError, match="needs an open watch"):
        watcher.step()
    with watcher, pytest.raises(RuntimeError, match="already open"), watcher:
        pass


def test_the_example_in_the_docstring_holds():
    failed, attempted = doctest.testmod(watcher_module)
    assert attempted > 0 and failed == 0
