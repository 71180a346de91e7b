"""A fault as a scenario states it, in a `[[fault]]` table."""

from typing import Annotated, Self

from pydantic import BeforeValidator, Field, model_validator

from epsim.formats.validation import Count, Natural, NonNegative, Positive, StrictModel, one_of

# For each kind, the keys that it needs and those that it may have.
_AIM = ("call", "step")
_KEYS = {
    "drop_doorbell": (("rank",), _AIM),
    "delay_rank": (("rank", "time_us"), _AIM),
    "kill_rank": (("rank",), _AIM),
    "skip_call": (("rank",), ("call",)),
    "reorder": (("rank", "time_us"), _AIM),
    "take_sms": (("rank", "num_sms"), (*_AIM, "time_us")),
    "collective": (("rank",), (*_AIM, "name", "num_sms", "time_us")),
    "slow_link": (("link", "factor"), ()),
    "cut_link": (("link",), ()),
}
_one_or_several = BeforeValidator(
    lambda one: [one] if isinstance(one, int | str) else one, json_schema_input_type=Natural | list[Natural]
)


class Fault(StrictModel):
    kind: Annotated[str, one_of(*_KEYS)]
    rank: Annotated[tuple[Natural, ...], _one_or_several] = ()
    """One rank, or several."""
    call: str = ""
    """A call's name, such as "combine", or "combine 2" for the second. By default the first with such a step."""
    step: str = ""
    """Words of a step's label, such as "signal". By default the first step that the fault can act on."""
    link: str = ""
    """A link's name, or a device's for all its links."""
    time_us: Annotated[NonNegative, Field(le=1e10)] | None = None
    factor: Annotated[Positive, Field(gt=1, le=1e6)] | None = None
    num_sms: Count | None = None
    name: str = "another collective"

    @model_validator(mode="after")
    def _has_the_keys_of_its_kind(self) -> Self:
        needed, optional = _KEYS[self.kind]
        if missing := [key for key in needed if getattr(self, key) in (None, "", ())]:
            raise ValueError(f"{self.kind} needs {' and '.join(missing)}")
        if stray := sorted(self.model_fields_set - {"kind", *needed, *optional}):
            raise ValueError(f"{self.kind} takes {', '.join((*needed, *optional))}, and not {stray[0]}")
        return self
