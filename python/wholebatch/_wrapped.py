"""What `wrap` takes and gives, in every framework."""

from typing import ParamSpec, Protocol, TypeVar

from ._report import Report

Arguments = ParamSpec("Arguments")
Returned = TypeVar("Returned", covariant=True)


class Wrapped(Protocol[Arguments, Returned]):
    #: The report of the last call that did not raise.
    report: Report | None

    def __call__(self, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Returned: ...


def check_callable(fn: object) -> None:
    if not callable(fn):
        raise TypeError(
            f"wholebatch: expected the step function first, but got {fn!r}. Write "
            'wrap(step, "2GiB"), or plan(step, *args, memory="2GiB").'
        )
