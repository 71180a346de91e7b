"""Tests the HTML pages that `--report` writes, and the CSV files written beside them."""

import csv
import json
import shutil
from html.parser import HTMLParser

import pytest

from epsim._util import shipped_paths
from epsim.formats.calibration import shipped_calibration
from epsim.inputs.readers.measurement_table import read_measurements
from epsim.report.html.command_pages import write_validation_page
from epsim.studies.calibrate.prediction_errors import predict_rows

RUN = ["run", "--topology", "h100-ib", "--model", "deepseek-v3", "--ep", "16", "--tokens", "16"]
MARKUP = "=1+<img src=x onerror=alert(1)>$x^$ {{7*7}}"


class Page(HTMLParser):
    """Collects the tags, the texts and the linked addresses of an HTML file."""

    def __init__(self, path):
        super().__init__()
        self.tags, self.texts, self.references = [], [], []
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.references += [value for name, value in attributes if name.endswith(("href", "src"))]

    def handle_data(self, data):
        self.texts.append(data.strip())


@pytest.fixture
def plan(epsim, tmp_path):
    """Writes plan.html and plan.csv for a topology whose name must be escaped, and returns the candidates."""
    shutil.copy(shipped_paths.TOPOLOGIES / "nvl72.toml", tmp_path / f"{MARKUP}.toml")
    where = "--topology", f"{MARKUP}.toml", "--topology", "h100-ib", "--ep", "8,16", "--library", "trtllm,nccl"
    where += "--tokens", 16, "--price", 3
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path)
        status, out, _ = epsim(
            "plan", "--model", "deepseek-v3", *where, "--report", "plan.html", "--csv", "plan.csv", "--json"
        )
    assert status == 0
    return json.loads(out)["candidates"]


def test_a_plans_page_and_csv_keep_names_as_text(plan, tmp_path):
    page = Page(tmp_path / "plan.html")
    assert (page.tags.count("svg"), {"img", "script"} & set(page.tags)) == (3, set())
    assert all(reference.startswith(("#", "data:")) for reference in page.references)
    assert {MARKUP, f"{MARKUP} with trtllm at EP16"} <= set(page.texts)
    with (tmp_path / "plan.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert (len(rows), rows[0]["format"], rows[0]["topology"]) == (len(plan), "1", f"'{MARKUP}.toml")
    assert float(rows[0]["combine.high_us"]) == plan[0]["phases"]["combine"]["range_us"][1]


def test_a_plans_page_records_its_inputs(epsim, tmp_path):
    request = "plan --model qwen3-30b-a3b --topology l20-pcie --ep 8 --library nccl-agrs --tokens 1,2,4 --price 1.25"
    request += f" --attention-us 210@32,420@128 --expert-us 7@1 --report {tmp_path}/plan.html"
    epsim(*request.split())
    assert {"NVIDIA L20", "210 at 32, 420 at 128", "1.25", f"epsim {request}"} <= set(
        Page(tmp_path / "plan.html").texts
    )


@pytest.mark.parametrize(
    ("times", "caveat"),
    [("--communication-only", "nothing is ranked or priced"), ("--attention-us 9", "It uses your compute times")],
)
def test_a_plans_page_says_where_its_compute_times_come_from(epsim, tmp_path, times, caveat):
    request = f"plan --model qwen3-30b-a3b --topology nvl72 --ep 8 --library nccl-agrs --tokens 2 {times}"
    epsim(*request.split(), "--report", tmp_path / "plan.html")
    assert any(caveat in text for text in Page(tmp_path / "plan.html").texts)


def test_a_topology_that_misses_the_target_has_its_curve(epsim, tmp_path):
    request = (
        "plan --model qwen3-30b-a3b --topology l20-pcie --topology nvl72 --ep 8 --library nccl-agrs --tokens 64,96,128"
    )
    out = epsim(*request.split(), "--max-batch", 128, "--target-ms", 8, "--report", tmp_path / "plan.html")[1]
    assert "l20-pcie misses the target" in out
    assert "l20-pcie with nccl-agrs at EP8" in Page(tmp_path / "plan.html").texts


@pytest.fixture
def browser():
    api = pytest.importorskip("playwright.sync_api", reason="needs the browser extra")
    if not (chromium := next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)):
        pytest.skip("there is no Chromium on the PATH")
    with api.sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


def test_a_browser_shows_a_plan_with_no_error_and_no_request(request, tmp_path):
    request.getfixturevalue("plan")
    page, events = request.getfixturevalue("browser").new_page(viewport={"width": 1100, "height": 800}), []
    for event in "console", "pageerror", "dialog":
        page.on(event, lambda what: events.append(str(what)))
    page.on("request", lambda request: events.append(request.url))
    page.goto(address := (tmp_path / "plan.html").as_uri())
    assert events == [address]
    assert page.inner_text(".headline").startswith(f"{MARKUP} with trtllm at EP16 is recommended as the cheapest")
    assert [chart.bounding_box()["width"] > 900 for chart in page.locator("figure svg").all()] == [True] * 3
    assert page.evaluate("document.documentElement.scrollWidth") == 1100


def test_a_hangs_page_has_the_wait_chain(epsim, tmp_path):
    fault = '[[fault]]\nkind = "skip_call"\nrank = 3\ncall = "combine"'
    (scenario := tmp_path / "hang.toml").write_text(f"title = '{MARKUP}'\n{fault}")
    status, out, _ = epsim(*RUN, scenario, "--report", tmp_path / "hang.html", "--json")
    texts = Page(tmp_path / "hang.html").texts
    chain = " ".join(filter(None, texts[texts.index(f"the cause: {json.loads(out)['findings'][0]['id']}") + 1 :]))
    assert (status, texts.count(MARKUP)) == (1, 2)
    assert chain.startswith("rank 3 left combine")
    assert "blocked by the cause 15 ranks (0, 1, 2, 4, ...)" in chain
    assert "waits forever" in texts


def test_a_timeline_that_samples_ranks_includes_the_faulty_rank(epsim, monkeypatch, tmp_path):
    monkeypatch.setattr("epsim.report.html.run_charts._MAX_SAMPLED_RANKS", 2)
    (scenario := tmp_path / "hang.toml").write_text('[[fault]]\nkind = "kill_rank"\nrank = 13')
    epsim(*RUN, scenario, "--report", tmp_path / "hang.html")
    assert ("13" in (texts := Page(tmp_path / "hang.html").texts), "11" in texts) == (True, False)


def test_a_page_of_cases_leads_with_the_cause(epsim, tmp_path):
    epsim("run", "demo/doorbell_hang", "--report", tmp_path / "run.html")
    assert "1 of 2 cases run. These fail: as_released (hang: doorbell-not-rung)." in Page(tmp_path / "run.html").texts


def test_a_run_that_breaks_a_rule_has_a_page_and_no_trace(epsim, tmp_path):
    files = "--report", tmp_path / "run.html", "--trace", tmp_path / "run.json"
    status, _, err = epsim(*RUN, "--library", "trtllm", *files)
    assert (status, "no trace" in err, (tmp_path / "run.json").exists()) == (1, True, False)
    assert "It stops with an error: needs-one-nvlink-domain." in Page(tmp_path / "run.html").texts


def test_a_sweeps_page_colours_by_bottleneck(epsim, tmp_path):
    epsim("sweep", *RUN[1:], "--vary", "cluster.nic_gbit=400,800", "--report", tmp_path / "sweep.html")
    assert {"limited by NIC", "limited by PCIe", "nic_gbit=800"} <= set(Page(tmp_path / "sweep.html").texts)


def test_validation_has_a_page_and_a_csv(epsim, tmp_path):
    header = "id,library,mode,phase,gpu,ep,tokens,hidden,experts,topk,measured_us"
    (table := tmp_path / "mine.csv").write_text(f"{header}\n@a,deepep-v1,low_latency,combine,H100,8,16,7168,256,8,50")
    out = epsim("validate", table, "--report", tmp_path / "page.html", "--csv", tmp_path / "out.csv", "--json")[1]
    error = abs(json.loads(out)["rows"][0]["predicted_us"] / 50 - 1)
    assert any(f"median error of 1 rows is {error:.1%}" in text for text in Page(tmp_path / "page.html").texts)
    assert "\n1,'@a," in (tmp_path / "out.csv").read_text()
    assert "this is the input" in epsim("validate", table, "--csv", table)[2]


def test_a_page_of_fitted_rows_leads_with_the_held_out_errors(tmp_path):
    calibration = shipped_calibration()
    predictions = predict_rows(read_measurements(shipped_paths.MEASUREMENTS)[:1], calibration)
    write_validation_page(tmp_path / "page.html", predictions, calibration, is_published=True)
    headline = next(text for text in Page(tmp_path / "page.html").texts if "median error" in text)
    assert f"{calibration.series_left_out['all'].median:.1%}" in headline
