"""Runs the commands and examples of the README and docs/, each block in a folder of its own: `make docs`."""

import json
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.inputs.readers import samples

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
UNAVAILABLE = 3


def blocks(page, languages):
    return re.findall(rf"^```(?:{languages})\n(.*?)^```", page.read_text(), re.S | re.M)


def commands(block):
    """Those that call epsim or pytest. In a transcript, only the lines after a prompt are commands."""
    lines = block.replace("\\\n", " ").splitlines()
    typed = [line[2:] for line in lines if line.startswith("$ ")] or lines
    return [shlex.split(line, comments=True) for line in typed if line.startswith(("epsim ", "pytest "))]


def examples(languages):
    return [
        pytest.param(block, id=f"{page.stem}-{number}")
        for page in PAGES
        for number, block in enumerate(blocks(page, languages), start=1)
    ]


@pytest.fixture
def folder(tmp_path):
    """Holds the files that the pages say a reader has."""
    ports = [(f"mlx5_{nic}", True, 400, "InfiniBand") for nic in range(8)]
    files = {
        "topo.txt": samples.hgx(),
        "ibstat.txt": samples.ibstat(ports),
        "topology.conf": "SwitchName=leaf0 Nodes=node[0-3]\n",
        "config.json": samples.MODEL_CONFIG,
        "counts.json": json.dumps({"logical_count": [list(range(1, 129))]}),
        "ours.csv": samples.MEASUREMENTS,
        "node0.log": samples.FAILURE_LOG,
        "launch.sh": "sglang serve deepseek-ai/DeepSeek-V3 --tp 16 --attn-dp-size 16 --nnodes 2 "
        "--moe-a2a-backend deepep --max-running-requests 2048\n",
        "node1.log": "Loading weights\n",
        "bench.log": samples.low_latency_log(45, 70, ep=8),
        "alltoall.log": samples.nccl_tests_log("alltoall", 16, {2**30: 12_000}),
        "next-gen.toml": blocks(ROOT / "docs/extending.md", "toml")[0],
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    shutil.copytree(ROOT / "scenarios", tmp_path / "scenarios")
    return tmp_path


def run(words, folder):
    return subprocess.run([sys.executable, "-m", *words], cwd=folder, capture_output=True, text=True, check=False)


@pytest.mark.parametrize("block", [each for each in examples("sh|console") if commands(each.values[0])])
def test_the_commands_work(block, folder):
    for words in commands(block):
        done = run(words, folder)
        allowed = {0}
        if "gpu" in words or words[1] == "build":
            allowed.add(UNAVAILABLE)
        if words[1] == "diagnose":
            allowed.add(1)  # It found the failure.
        assert done.returncode in allowed, f"{shlex.join(words)}\n{done.stdout}{done.stderr}"
        assert "Traceback" not in done.stderr


@pytest.mark.parametrize("block", [each for each in examples("console") if each.id.startswith("README")])
def test_the_readme_shows_real_output(block, folder):
    printed = "".join(run(words, folder).stdout for words in commands(block)).split()
    shown = [word for line in block.splitlines() if not line.startswith("$ ") for word in line.split()]
    assert printed == shown


@pytest.mark.parametrize("block", examples("python"))
def test_the_python_runs(block, folder):
    if "import torch" in block:
        pytest.importorskip("torch")  # tests/backends/gpu runs the adapter's example in rank processes.
    (folder / "example.py").write_text(block)
    done = run(["example"], folder)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_the_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.S)
    for path, heading in re.findall(r"]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if heading:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert heading in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]
