"""Keras on its JAX back end. Each step is a pure function, which `wholebatch.jax.wrap` takes."""

from typing import Any

from .. import _host_versions, _hosts
from .._hosts import Method
from .._limits import Memory
from ..jax import wrap
from ._optimizers import explain_accumulation

_host_versions.require("keras", floor=_host_versions.KERAS_ON_JAX)

#: The values of a model's variables, in lists by their kind.
State = tuple[list[Any], ...]


class Adapter:
    def __init__(self, model: Any, memory: Memory, options: dict[str, Any]) -> None:
        self.model = model
        in_axes = (None, options.pop("in_dims", 0))
        if unknown := sorted(options.keys() - {"micro_batch", "strict"}):
            raise TypeError(
                f"wholebatch.keras.wrap: {unknown[0]} is not an option on the JAX back end. It "
                "takes micro_batch, in_dims and strict."
            )
        self.wrap: Method = lambda step: wrap(step, memory, in_axes=in_axes, **options)
        self.wrap(model.train_step)  # A bad option is reported here and not at the first step.

    def install(self) -> None:
        _hosts.override(self.model, "make_train_function", self._make_train_function)
        _hosts.override(self.model, "_make_function", self._make_function)

    def _make_train_function(self, make: Method, *args: Any, **kwargs: Any) -> Any:
        if self.model.train_function is None:
            explain_accumulation(self.model)
        return make(*args, **kwargs)

    def _make_function(self, make: Method, step: Method, *args: Any, **kwargs: Any) -> Method:
        wrapped = self.wrap(step)
        function = make(wrapped, *args, **kwargs)

        def run(state: State, batches: Any) -> Any:
            try:
                result = function(state, batches)
            except StopIteration:  # The end of the data, which Keras expects.
                raise
            except BaseException:
                self._restore(state)
                raise
            self.model.report = wrapped.report
            return result

        return run

    def _restore(self, state: State) -> None:
        """Keras empties the variables while it holds their values, and an error would lose them."""
        model = self.model
        kinds = [model.trainable_variables, model.non_trainable_variables]
        if len(state) == 4:
            kinds.append(model.optimizer.variables)
        if len(state) > 2:
            kinds.append(model.metrics_variables)
        for variables, values in zip(kinds, state, strict=True):
            for variable, value in zip(variables, values, strict=True):
                if not value.is_deleted():  # A step that has run has donated its inputs.
                    variable.assign(value)
