"""Prints the micro-benchmarks of `epsim calibrate --backend gpu`."""

from pathlib import Path

from epsim.formats.gpu_calibration import GpuCalibration
from epsim.report.console import printable, show, table


def print_gpu_calibration(calibration: GpuCalibration, path: Path) -> None:
    columns = ("SMs", *(f"{kind} (GB/s)" for kind in calibration.stream_us))
    rates, by_kind = table(*columns, right=columns), list(map(calibration.gbytes_s, calibration.stream_us))
    for num_sms in calibration.num_sms:
        rates.add_row(str(num_sms), *(f"{gbytes_s[num_sms]:,.0f}" for gbytes_s in by_kind))
    columns = ("ranks", "launch (us)", "rendezvous (us)", "signal (us)")
    latencies = table(*columns, right=columns)
    for num_ranks, sharing in calibration.sharing.items():
        latencies.add_row(str(num_ranks), *(f"{time_us:.1f}" for time_us in sharing.model_dump().values()))
    show(
        printable(f"{calibration.machine['gpu_name']}. A copy's reads and writes both count."),
        rates,
        latencies,
        printable(f"Saved in {path}, where `epsim run --backend gpu` finds it and scales the simulator to this GPU."),
    )
