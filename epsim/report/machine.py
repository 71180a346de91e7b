"""A GPU's micro-benchmarks in a terminal."""

from pathlib import Path

from epsim.gpu.microbenchmarks import GpuCalibration
from epsim.report.console import printable, show, table


def print_gpu_calibration(calibration: GpuCalibration, path: Path) -> None:
    columns = ("SMs", *(f"{kind} GB/s" for kind in calibration.stream_us))
    rates, by_kind = table(*columns, right=columns), list(map(calibration.gbytes_s, calibration.stream_us))
    for num_sms in calibration.num_sms:
        rates.add_row(str(num_sms), *(f"{gbytes_s[num_sms]:,.0f}" for gbytes_s in by_kind))
    launches = ", ".join(f"{time_us:.1f} us with {ranks}" for ranks, time_us in calibration.launch_us.items())
    show(
        printable(f"{calibration.machine['gpu_name']}; a copy's reads and writes both count"),
        rates,
        f"A signal takes {calibration.signal_us:.1f} us. By ranks on the GPU, a launch takes {launches}.",
        printable(f"Saved in {path}, where `epsim run --backend gpu` finds it."),
    )
