"""Compares what a GPU run observed with what the simulator predicted. It reads both results and changes neither."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

import numpy as np

from epsim._util.arrays import Ints
from epsim.backends.signature_match import prints_signature
from epsim.formats.result import ComparedAspect, Phase, Result, failure_cause

TRAFFIC_TOLERANCE = 0.01


@dataclass
class Comparison:
    compared: list[ComparedAspect] = field(default_factory=list)
    disagreements: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def compare_outcomes(
        self, observed: Result, predicted: Result, *, observable: Mapping[str, str], faulty_ranks: Collection[int]
    ) -> None:
        """`observable` maps the id of a predicted failure to the id under which a GPU run reports it."""
        observed_cause, predicted_cause = failure_cause(observed), failure_cause(predicted)
        self.compared += ["outcome", "cause"] if observed_cause and predicted_cause else ["outcome"]
        if (observed.outcome, observed_cause) == (predicted.outcome, predicted_cause):
            return
        if _shows_predicted_failure(observed, predicted, observable, faulty_ranks):
            self.notes.append(
                f"The observed {observed.outcome} ({observed_cause}) is how epsim's kernels show the predicted"
                f" {predicted.outcome} ({predicted_cause}). The library did not run, so its own error was not observed."
            )
        elif observed.outcome != predicted.outcome:
            self.disagreements.append(f"predicted {predicted.outcome}, measured {observed.outcome}")
        else:
            self.disagreements.append(f"predicted the cause {predicted_cause}, measured {observed_cause}")

    def compare_library_outcomes(self, observed: Result, predicted: Result) -> None:
        """Holds the library itself to the predicted outcome, and to the line that it is predicted to print."""
        self.compared.append("outcome")
        if observed.outcome != predicted.outcome:
            self.disagreements.append(f"predicted {predicted.outcome}, measured {observed.outcome}")
        if observed.outcome != predicted.outcome or predicted.outcome == "ok":
            return
        cause = predicted.findings[0]
        lines = [text for finding in observed.findings for text in (finding.message, finding.signature)]
        if cause.id != failure_cause(observed) and not cause.signature:
            self.notes.append(f"The predicted cause, {cause.id}, prints nothing, so the run cannot confirm it.")
            return
        self.compared.append("cause")
        if cause.id != failure_cause(observed) and not prints_signature(cause.signature, lines):
            self.disagreements.append(
                f"predicted the cause {cause.id}, and its line was not printed: {cause.signature}"
            )

    def compare_adapter_outcomes(self, observed: Result, predicted: Result) -> None:
        """The prediction is for another library, whose waits may or may not have deadlines."""
        self.compared.append("outcome")
        outcomes = {observed.outcome, predicted.outcome}
        if len(outcomes) > 1 and outcomes != {"hang", "timeout"}:
            self.disagreements.append(f"predicted {predicted.outcome}, measured {observed.outcome}")

    def compare_nic_bytes(self, observed: Mapping[str, Ints], predicted: Mapping[str, Ints]) -> None:
        """Both hold each call's payload bytes, as source ranks x target ranks."""
        self.compared.append("traffic")
        worst = 0.0
        for call, carried in observed.items():
            errors = np.abs(predicted[call] - carried) / np.maximum(carried, 1)
            worst = max(worst, errors.max())
            if len(differing := np.argwhere(errors > TRAFFIC_TOLERANCE)):
                source, target = differing[0]
                self.disagreements.append(
                    f"{call} was predicted to send {predicted[call][source, target]} bytes from rank {source} to rank "
                    f"{target}, and the NIC carried {carried[source, target]}; {len(differing)} pairs differ by over "
                    f"{TRAFFIC_TOLERANCE:.0%}"
                )
        total = sum(int(carried.sum()) for carried in observed.values())
        self.notes.append(
            f"The NICs carried {total:,} bytes. The prediction for each call and pair of ranks is within {worst:.2%}."
        )

    def compare_stranded_requests(self, observed: Ints, predicted: Ints, *, tolerance: Ints | int) -> None:
        """The arrays count the requests that were posted and never rung, as ranks x peers x QPs."""
        self.compared.append("traffic")
        self.notes.append("The traffic that was compared is the number of stranded requests on each QP.")
        if len(differing := np.argwhere(np.abs(observed - predicted) > tolerance)):
            rank, peer, qp = differing[0]
            self.disagreements.append(
                f"rank {rank}, QP {qp} to rank {peer}: predicted {predicted[rank, peer, qp]} stranded, "
                f"measured {observed[rank, peer, qp]}; {len(differing)} QPs differ"
            )

    def compare_times(
        self, observed: Mapping[str, Phase], predicted: Mapping[str, Phase], *, tolerance: float | None
    ) -> None:
        """`tolerance` is a share of the observed time. Without one, times are not compared."""
        times_us = {
            name: (phase.time_us, predicted_us)
            for name, phase in observed.items()
            if phase.time_us and (predicted_us := predicted.get(name, Phase()).time_us)
        }
        if not times_us:
            return
        if tolerance is None:
            self.notes.append("Times were not compared. Set expect.tolerance to compare them.")
            return
        self.compared.append("time")
        self.disagreements += [
            f"{name} was predicted at {predicted_us:.1f} us and measured at {observed_us:.1f} us, "
            f"beyond the tolerance of {tolerance:.0%}"
            for name, (observed_us, predicted_us) in times_us.items()
            if abs(predicted_us / observed_us - 1) > tolerance
        ]


def _shows_predicted_failure(
    observed: Result, predicted: Result, observable: Mapping[str, str], faulty_ranks: Collection[int]
) -> bool:
    """Returns whether the run stopped at the predicted step.

    The outcomes may differ, since the kernels' deadline also ends a wait for which the library has none.
    """
    cause = failure_cause(observed)
    if cause is None or cause != observable.get(failure_cause(predicted) or ""):
        return False
    message, signature = observed.findings[0].message, predicted.findings[0].signature
    if cause == "gpu-rank-failed":  # A rank can crash for any reason, so it must have printed the predicted line.
        return bool(signature) and signature in message
    if cause == "gpu-wait-timeout":  # A wait can time out for any peer, so it must have been for a faulty one.
        return any(re.search(rf" rank {rank}\b", message) for rank in faulty_ranks)
    return True
