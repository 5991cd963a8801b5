import traceback


class BudgetError(RuntimeError):
    """The step cannot run inside its budget. Raised before the memory is taken.

    Attributes:
        needed_bytes: The least budget that is known to be needed.
        budget_bytes: The budget that the step had.
    """

    __module__ = "wholebatch"

    def __init__(self, message: str, needed_bytes: int = 0, budget_bytes: int = 0) -> None:
        super().__init__(message)
        self.needed_bytes = needed_bytes
        self.budget_bytes = budget_bytes


def summary(error: BaseException) -> str:
    """What the other processes of a group are told of an error."""
    lines = traceback.TracebackException(type(error), error, None).format_exception_only()
    text = next(lines).strip()
    text = str(error) if isinstance(error, BudgetError) else text
    return text.encode(errors="replace").decode()
