"""The `[[fault]]` table of a scenario, which describes one fault to inject."""

from typing import Annotated, Self

from pydantic import BeforeValidator, Field, model_validator

from epsim.formats.validation import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, StrictModel, one_of

_TRIGGER_KEYS = ("call", "step")
# Each kind of fault has its required keys, followed by its optional keys.
_KEYS_BY_KIND = {
    "drop_doorbell": (("rank",), _TRIGGER_KEYS),
    "delay_rank": (("rank", "time_us"), _TRIGGER_KEYS),
    "kill_rank": (("rank",), _TRIGGER_KEYS),
    "skip_call": (("rank",), ("call",)),
    "reorder": (("rank", "time_us"), _TRIGGER_KEYS),
    "take_sms": (("rank", "num_sms"), (*_TRIGGER_KEYS, "time_us")),
    "collective": (("rank",), (*_TRIGGER_KEYS, "name", "num_sms", "time_us")),
    "slow_link": (("link", "factor"), ()),
    "cut_link": (("link",), ()),
}
_accept_single_rank = BeforeValidator(
    lambda value: [value] if isinstance(value, int | str) else value,
    json_schema_input_type=NonNegativeInt | list[NonNegativeInt],
)


class Fault(StrictModel):
    """A fault to inject into a rank or a link. Its kind decides which of the other keys it takes."""

    kind: Annotated[str, one_of(*_KEYS_BY_KIND)]
    """What goes wrong, such as `drop_doorbell` or `slow_link`."""
    rank: Annotated[tuple[NonNegativeInt, ...], _accept_single_rank] = ()
    """The rank, or the list of ranks, that the fault acts on."""
    call: str = ""
    """The call to act in, such as "combine", or "combine 2" for the second; by default the first that has the step."""
    step: str = ""
    """Words from the label of the step to act on, such as "signal"; by default the first step that the fault fits."""
    link: str = ""
    """The name of the link to slow or cut, or the name of a device to select all of its links."""
    time_us: Annotated[NonNegativeFloat, Field(le=1e10)] | None = None
    """The delay in microseconds, or for `take_sms` how long the SMs are held, which by default is forever."""
    factor: Annotated[PositiveFloat, Field(gt=1, le=1e6)] | None = None
    """The factor by which `slow_link` divides the link's bandwidth."""
    num_sms: PositiveInt | None = None
    """The number of SMs that the other kernel holds; with it, a `collective` runs on another CUDA stream."""
    name: str = "another collective"
    """The name under which findings refer to a `collective`, by default "another collective"."""

    @model_validator(mode="after")
    def _check_keys_match_kind(self) -> Self:
        required, optional = _KEYS_BY_KIND[self.kind]
        if missing := [key for key in required if getattr(self, key) in (None, "", ())]:
            raise ValueError(f"{self.kind} needs {' and '.join(missing)}")
        if unexpected := sorted(self.model_fields_set - {"kind", *required, *optional}):
            raise ValueError(f"{self.kind} takes {', '.join((*required, *optional))}, and not {unexpected[0]}")
        return self
