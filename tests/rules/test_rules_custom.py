"""Rules for users' own operators, and the checker that tests them."""

import re
from pathlib import Path

import pytest
import torch

import wholebatch as wb


@pytest.fixture
def define():
    """Defines operators that last for one test."""
    libraries = {}

    def define(schema, kernel, fake=None, **options):
        name = schema.partition("(")[0]
        if name in libraries:
            libraries[name]._destroy()
        library = libraries[name] = torch.library.Library("testing", "FRAGMENT")
        library.define(schema, **options)
        library.impl(name, kernel, "CompositeExplicitAutograd")
        torch.library.register_fake(f"testing::{name}", fake or kernel, lib=library)
        return getattr(torch.ops.testing, name)

    yield define
    for library in libraries.values():
        library._destroy()


def run(op, *args, **options):
    with wb.budget(micro_batch=3, **options) as block:
        result = wb.keep(op(wb.split(args[0]), *args[1:]))
    return result, [whole.name for whole in block.report.whole_ops]


def test_the_example_in_the_docs_runs():
    page = (Path(__file__).parents[2] / "docs" / "custom-operators.md").read_text()
    names = {}
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], names)
    gate, x, w = names["gate"], names["x"], names["w"]
    with wb.budget(micro_batch=2, strict=True):
        gate(wb.split(x), w).sum().backward()
    torch.testing.assert_close(w.grad, torch.autograd.grad((x @ w).sigmoid().sum(), w)[0])


def test_an_operator_runs_in_pieces_only_while_it_has_a_rule(define, device):
    rows = []
    op = define(
        "twice(Tensor x) -> Tensor", lambda x: rows.append(len(x)) or 2 * x, torch.empty_like
    )
    x = torch.randn(7, 2, device=device)
    for pattern in (None, "x:b* -> b*", None, "x:_c -> _c", "0:. -> ."):
        rows.clear()
        wb.register_rule(op, pattern)
        result, whole_ops = run(op, x)
        splits = pattern in ("x:b* -> b*", "0:. -> .")
        assert torch.equal(result, 2 * x)
        assert sum(rows) == 7 and (max(rows) <= 3 if splits else rows == [7])
        assert whole_ops == ([] if splits else ["testing::twice"])


def test_lists_options_broadcasts_and_sums(define, float64, device):
    def kernel(xs, scale, shift):
        scaled = [x * scale + (0 if shift is None else shift) for x in xs]
        return scaled, sum(x.sum() for x in scaled)

    op = define("many(Tensor[] xs, Tensor scale, Tensor? shift) -> (Tensor[], Tensor)", kernel)
    wb.register_rule("testing::many", "xs:bc ~scale:bc ~shift:bc -> bc +")
    xs = [torch.randn(5, 3, device=device) for _ in range(2)]
    scale, shift = torch.randn(3, device=device), torch.randn(5, 1, device=device)
    assert wb.check_rule(op, xs, scale, None) == [(0, 0), (0, 1), (1, 0), (1, 1), (2, 0)]
    assert (3, 0) in wb.check_rule(op, xs, scale, shift=shift)


def test_a_call_that_does_not_fit_the_pattern_runs_whole(define):
    op = define("scan(Tensor x) -> Tensor", lambda x: x.cumsum(-1))
    wb.register_rule(op, "x:b_ -> b_")
    result, whole_ops = run(op, torch.ones(7))
    assert result.tolist() == [1, 2, 3, 4, 5, 6, 7]
    assert whole_ops == ["testing::scan"]


def test_a_rule_ends_with_its_operators_definition(define):
    x = torch.ones(7)
    op = define("step(Tensor x) -> Tensor", lambda x: x + 1)
    wb.register_rule(op, "x:b -> b")
    assert run(op, x)[1] == []
    op = define("step(Tensor x) -> Tensor", lambda x: x.cumsum(0))
    result, whole_ops = run(op, x)
    assert torch.equal(result, x.cumsum(0)) and whole_ops == ["testing::step"]


def test_a_fake_kernel_that_changes_its_answer_is_believed(define):
    dtypes = [torch.float32]
    op = define("cast(Tensor x) -> Tensor", lambda x: x.to(dtypes[-1], copy=True))
    wb.register_rule(op, "x:b -> b")
    assert run(op, torch.ones(7))[0].dtype == torch.float32
    dtypes.append(torch.float64)
    assert run(op, torch.ones(7))[0].dtype == torch.float64


def test_defining_an_operator_again_while_its_calls_wait_is_an_error(define):
    op = define("step(Tensor x) -> Tensor", lambda x: x + 1)
    wb.register_rule(op, "x:b -> b")
    with pytest.raises(RuntimeError, match="unregistered or defined again"), wb.budget():
        wb.keep(op(wb.split(torch.ones(7))))
        define("step(Tensor x) -> Tensor", lambda x: x + 2)


def test_an_error_in_a_kernel_reaches_the_caller_and_changes_nothing(define):
    def kernel(x):
        raise KeyError("from the kernel")

    op = define("broken(Tensor x) -> Tensor", kernel, torch.empty_like)
    wb.register_rule(op, "x:b -> b")
    total = torch.zeros(())
    with pytest.raises(KeyError, match="from the kernel"), wb.budget(micro_batch=3):
        total += op(wb.split(torch.ones(7))).sum()
    assert total == 0


@pytest.mark.parametrize(
    ("kernel", "pattern", "complaint"),
    [
        (lambda x: x.mean(0), "x:bc -> +c", "result 0 differs"),
        (lambda x: x.softmax(1), "x:bc -> bc", "dimension 1 of tensor 0"),
        (lambda x: x.sum(0), "x:bc -> bc", "testing::op took the batch whole"),
        (lambda x: x.flip(0), "x:bc -> bc", "result 0 differs"),
    ],
)
def test_the_checker_finds_a_wrong_rule(define, float64, kernel, pattern, complaint):
    op = define("op(Tensor x) -> Tensor", kernel)
    wb.register_rule(op, pattern)
    with pytest.raises(AssertionError, match=complaint):
        wb.check_rule(op, torch.randn(5, 3))


def test_the_checker_finds_a_wrong_rule_in_the_backward(define, float64):
    backward = define("centre(Tensor x) -> Tensor", lambda x: x - x.mean(0))
    wb.register_rule(backward, "x:b_ -> b_")

    class Function(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 2)
        backward = staticmethod(lambda ctx, grad: torch.ops.testing.centre(grad.detach()))

    def step(x):
        return Function.apply(x) * x

    with pytest.raises(AssertionError, match="gradient 0 differs"):
        wb.check_rule(step, torch.randn(5, 3, requires_grad=True))


def test_the_checker_leaves_its_arguments_and_the_generator_alone(float64):
    x = torch.randn(5, 3)
    before, state = x.clone(), torch.get_rng_state()
    assert wb.check_rule(lambda x: x.add_(torch.rand_like(x)), x) == [(0, 0), (0, 1)]
    assert torch.equal(x, before) and torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    ("pattern", "complaint"),
    [
        ("", 'no "->"'),
        ("bk,kn->bn", "not of the form name:dimensions"),
        ("x:b,w:n -> bn", "spaces separate tensors"),
        ("x:...k -> ...", "more than one"),
        ("x:Bk -> B", "only the letters a to z"),
        ("x:bb -> b", "the label 'b' twice"),
        ("y:bk -> b", 'no tensor argument "y"'),
        ("count:b -> b", 'no tensor argument "count"'),
        ("x:bk 0:bk -> b", '"0" is named twice'),
        ("x:bk -> b b", r"1 result\(s\), and the pattern has 2"),
        ("x:bk ->", r"1 result\(s\), and the pattern has 0"),
        ("x:bk -> bn", "'n' is in a result but in no operand"),
        ("x:bk -> __", "no label could be split"),
        ("x:bk -> b_ -> b_", "only the letters"),
        ("x:bé -> b", "only the letters"),
    ],
)
def test_a_bad_pattern_is_refused_and_the_old_rule_stays(define, pattern, complaint):
    op = define("op(Tensor x, Tensor w, int count) -> Tensor", lambda x, w, count: x @ w)
    wb.register_rule(op, "x:bk w:kn -> +bn")
    with pytest.raises(ValueError, match=complaint):
        wb.register_rule(op, pattern)
    assert run(op, torch.ones(7, 2), torch.ones(2, 2), 1)[1] == []


@pytest.mark.parametrize(
    ("schema", "tags", "complaint"),
    [
        ("op(Tensor(a!) x) -> ()", (), "writes to an argument"),
        ("op(Tensor x) -> (Tensor, int)", (), "tensors and nothing else"),
        ("op(Tensor x) -> Tensor", (torch.Tag.nondeterministic_seeded,), "draws random numbers"),
    ],
)
def test_an_operator_that_cannot_be_replayed_takes_no_rule(define, schema, tags, complaint):
    with pytest.raises(ValueError, match=complaint):
        wb.register_rule(define(schema, lambda x: None, tags=tags), "x:b -> b")


@pytest.mark.parametrize(
    ("op", "pattern", "kind", "complaint"),
    [
        (torch.ops.aten.mm.default, "self:b_ -> b_", ValueError, "built in"),
        (torch.ops.aten.add, "self:. -> .", ValueError, "Name one"),
        ("testing::missing", "x:b -> b", ValueError, "no operator"),
        ("missing", "x:b -> b", ValueError, "no operator"),
        (torch.sin, "x:b -> b", TypeError, "needs no rule"),
        ("aten::sin.default", 3, TypeError, "expected a pattern"),
    ],
)
def test_only_a_users_operator_takes_a_rule(op, pattern, kind, complaint):
    with pytest.raises(kind, match=complaint):
        wb.register_rule(op, pattern)
