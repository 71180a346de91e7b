"""Times pytest's collection beside 1,000 files of other tools, with epsim's plugin and without it."""

import json
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

NUM_FILES, NUM_REPEATS, TARGET = 1000, 7, 1.5
ROWS = [{"id": n, "model": "llama", "case": "step", "text": "lorem ipsum " * 4} for n in range(740)]
DEPLOYMENT = {"cluster": {"topology": "ring", "nodes": 4}, "workload": {"model": "deepseek-v3", "tp": 2, "ep": 8}}
SIMULATION = {"cluster": {"topology": {"kind": "fat-tree"}}, "workload": {"model": "gpt3", "ep": 8}}
FILES = {
    "JSON fixtures of 76 KB": ("json", json.dumps(ROWS)),
    "JSON lists of Chinese words": ("json", json.dumps(["你好世界"] * 2000, ensure_ascii=False, indent=1)),
    "TOML with a cluster and a workload": ("toml", '[cluster]\nnodes = 4\n[workload]\nmodel = "x"\ntp = 2\nep = 8\n'),
    "JSON of 76 KB with a cluster and a workload": ("json", json.dumps(DEPLOYMENT | {"results": ROWS})),
    "JSON of 76 KB with a table for its topology": ("json", json.dumps(SIMULATION | {"results": ROWS})),
}


def cpu_time_s(folder, *options):
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    command = [sys.executable, "-m", "pytest", "--collect-only", "-q", "-p", "no:cacheprovider", *options]
    subprocess.run(command, cwd=folder, stdout=subprocess.DEVNULL, check=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def main():
    ratios = []
    for name, (suffix, text) in FILES.items():
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "test_theirs.py").write_text("def test_theirs(): pass\n")
            for number in range(NUM_FILES):
                Path(folder, f"{number}.{suffix}").write_text(text, encoding="utf-8")
            pairs = [(cpu_time_s(folder), cpu_time_s(folder, "-p", "no:epsim")) for _ in range(NUM_REPEATS)]
        with_s, without_s = map(min, zip(*pairs, strict=True))
        ratios.append(with_s / without_s)
        print(f"{name:45} {with_s:.2f} s against {without_s:.2f} s: {ratios[-1]:.2f}x")
    return 0 if max(ratios) <= TARGET else 1


if __name__ == "__main__":
    sys.exit(main())
