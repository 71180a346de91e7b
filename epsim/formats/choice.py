"""The `choices` of a scenario or a result, which describe one schedule by how it differs from the default order."""

from epsim.formats.validation import NonNegativeInt, StrictModel


class Choice(StrictModel):
    """One difference from the default order, in which the roles and the send queues take turns."""

    actor: str
    """The role, send queue or ring buffer that the choice is about."""
    at: NonNegativeInt
    """The number of the actor's step from which it is held back, or with `option` that of its decision, from 0."""
    option: NonNegativeInt | None = None
    """What the actor decides. Without it, the actor runs only when no actor that is listed earlier, or not at all, can."""

    def describe(self) -> str:
        if self.option is not None:
            return f"{self.actor} posts a request out of order (decision {self.at}, option {self.option})"
        return f"{self.actor} is held back" + (f" after {self.at} of its steps" if self.at else "")
