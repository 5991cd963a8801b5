"""Writes docs/operators.md from the engine's table of rules.

python tools/operator_table.py
"""

import textwrap
from pathlib import Path

import torch

from wholebatch import _C

PAGE = Path(__file__).parent.parent / "docs" / "operators.md"
USES = ("rule", "lowering", "expansion", "halo")

INTRODUCTION = """\
# Operators

<!-- Written by tools/operator_table.py. -->

wholebatch records ATen operators, below autograd. Whatever `torch.nn` or your own code builds from
the operators on this page can be split, and so can its derivatives.

- A **rule** says along which dimensions an operator can be cut, and how partial results combine.
  Along any other dimension, such as a `sort` or a `cumsum` across the batch, it runs whole.
- A **lowering** records other operators in its place. Batch norm becomes a statistic and its
  application, and a random operator becomes a counter-based draw.
- An **expansion** is a lowering that the planner uses only where the rule cannot follow a cut.
  Along the dimensions that they work on, a mean becomes a sum and a division, and a softmax, layer
  norm or group norm becomes a statistic and its application.
- A **halo** lets an operator that reads its neighbours be cut [in space](#space).
- **Views** need none of these, since their geometry says where the batch is.
- Any other operator takes the batch **whole**. That is exact, and `run.report.whole_ops` names it.
  [Your own operators](custom-operators.md) can be given rules.

[Compatibility](compatibility.md#code-that-falls-back) lists the common operators that run whole.

## Indices and masks

`index`, `index_select`, `gather`, `index_put`, `index_add`, `index_copy`, `scatter_add` and
`scatter_reduce` are cut along the entries of their index, and sums go straight into their
accumulators. Those with `index` in their name are also cut along the indexed dimension.
[Ragged rows](ragged.md) says what then stays whole.

Boolean indexing, `masked_select` and `masked_scatter` compute their mask at once, and become such
calls. So do bags of embeddings, `segment_reduce` and products of a sparse and a dense matrix.
`ctc_loss` is cut along the batch, with its targets padded or laid end to end.

## Positions

Some operators are told where their piece starts, and so are cut along positions too.

- Fused attention is cut along the batch, the heads and the queries, with any mask and with grouped
  queries. A piece of the queries reads the keys and values whole, and their gradients are summed.
  Under `is_causal` it skips the keys that come after it.
- `triu`, `tril`, `eye`, and the main diagonal of a square matrix are cut along rows or columns.
- The negative log-likelihood is cut along its classes, as `cross_entropy(logits.T, target)` needs.

## Space

Convolution, transposed convolution, pooling, padding and interpolation are cut along one dimension
of a sequence, an image or a volume. A piece is computed with enough neighbouring rows, so strides,
dilation and any padding are exact, and so are the indices of max pooling. Slices such as
`logits[:, :-1]` pass the cut on. Global pooling and the statistics of batch, instance and group
norm are barriers.

Interpolation is cut only if one length is a multiple of the other, and with `align_corners` only
if it is linear and enlarges. Adaptive pooling is cut into as many parts as divide both lengths.
`grid_sample`, `unfold` and `max_unpool` are not cut in space.

## Checks of data

A result that nothing uses is not computed, and so its operands are not checked. If the result or
its gradient is used, the block raises where plain PyTorch does: for a label or an index out of
range, say, or a probability above 1. The error comes when the work is done, which is at a read or
at the end of the block.

## Half precision

Partial results of float16 and bfloat16 are made and summed in float32, and only their total is
rounded. Running products and log-sum-exps are held in float64. Your own operators make their
partial sums in their own dtype.

## How they are checked

`make check-rules` runs PyTorch's OpInfo samples, and others where those have none, in float64. One
dimension after another is taken as the batch and cut into uneven pieces. The result and its first
and second derivatives are compared with plain PyTorch, and so are the result's strides, on permuted
and channels-last operands too. Operators with halos are also cut in space, with random strides,
dilations and paddings. The check fails if anything in the table is never really used. `make test`
runs a part of it, and requires that 90 % of the differentiable `nn.functional` entries, and of the
common tensor methods, split along the batch in both directions.

## On a GPU

The rules of CUDA's own operators, such as fused attention and cuDNN's RNNs, have been checked on a
CPU only, with stand-ins for their kernels. [GPUs](gpu.md) says how each runs.
"""


def operators_by_entry() -> dict[str, list[torch._ops.OpOverload]]:
    """The entries that some operator of this PyTorch leads to, with those operators."""
    found: dict[str, list[torch._ops.OpOverload]] = {}
    for name in sorted(torch._C._dispatch_get_all_op_names()):
        if name.startswith(("aten::", "wholebatch::")):
            op = overload_named(name)
            found.setdefault(_C.table_entry_of(op), []).append(op)
    del found[""]
    return found


def overload_named(name: str) -> torch._ops.OpOverload:
    namespace, _, rest = name.partition("::")
    packet, _, overload = rest.partition(".")
    return getattr(getattr(getattr(torch.ops, namespace), packet), overload or "default")


def page() -> str:
    """Depends on the table alone, and not on the version of PyTorch."""
    ours = {name for name, ops in operators_by_entry().items() if ops[0].namespace != "aten"}
    entries = {(name.rstrip("."), use) for name, use in _C.table_entries() if name not in ours}
    names = sorted({name for name, _ in entries}, key=lambda name: (name.strip("_"), name))
    uses = {name: [use for use in USES if (name, use) in entries] for name in names}
    rows = [f"| `{name}` | {', '.join(uses[name])} |" for name in names]
    note = (
        "Every operator that PyTorch tags as `pointwise` has a rule, and is not listed. A name "
        "without an overload also stands for the in-place and `out=` forms."
    )
    table = "\n".join(["| Operator | Has |", "|---|---|", *rows])
    return f"{INTRODUCTION}\n## The table\n\n{textwrap.fill(note, 100)}\n\n{table}\n"


if __name__ == "__main__":
    PAGE.write_text(page())
