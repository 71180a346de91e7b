"""The `choices` of a scenario or a result, which describe one schedule by how it differs from the default order."""

from epsim.formats.validation import NonNegativeInt, StrictModel


class Choice(StrictModel):
    """One difference from the default order, in which the roles and the send queues take turns."""

    actor: str
    """The role, send queue or ring buffer that is held back, or with `option` what is decided."""
    at: NonNegativeInt
    """The number of the actor's step from which it is held back, or with `option` that of the decision, from 0."""
    option: NonNegativeInt | None = None
    """The decision's result. Without it, the actor gives way to all that are listed earlier or not at all."""

    def describe(self) -> str:
        if self.option is not None:
            return f"{self.actor} (decision {self.at}, option {self.option})"
        return f"{self.actor} is held back" + (f" after {self.at} of its steps" if self.at else "")
