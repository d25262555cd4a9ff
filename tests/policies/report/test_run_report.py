"""Whole runs, from the command line to the page. Training dominates the time, so a test has one run."""

import hashlib
import json
import shutil

import pytest
from pydantic import TypeAdapter

from bumpless import api
from bumpless.api.report_types import RunReport
from bumpless.cli.main import main
from bumpless.deploy.policy_file import PolicyFile
from bumpless.plant.errors import InputError
from bumpless.plant.report_types import Report
from bumpless.policies.run_directory import RunDirectory
from support import report_fixtures as fixtures


def assert_self_contained(page):
    addresses = [
        value for _, attributes in page.tags for key, value in attributes.items() if key in ("src", "href")
    ]
    assert addresses
    assert all(address.startswith("data:image/svg+xml;") for address in addresses)
    assert not {"link", "iframe", "i"} & {tag for tag, _ in page.tags}


@pytest.mark.filterwarnings("ignore:.*`ReadOnly` qualifier")
def test_declared_gains_get_a_full_report_with_the_saving_from_retuning(tmp_path):
    run = tmp_path / "run"
    report = api.run(fixtures.write_scenario(tmp_path, fixtures.OVEN), run)
    TypeAdapter(Report).validate_json((run / "report.json").read_bytes(), strict=True)
    assert report.keys() == RunReport.__annotations__.keys()
    assert json.loads(json.dumps(report)) == json.loads((run / "report.json").read_text())
    assert report["file"]["sha256"] == hashlib.sha256((run / "policy.onnx").read_bytes()).hexdigest()
    assert PolicyFile.load(run / "policy.onnx").manifest.verdict.accepted == report["accepted"]

    # The limits lie one degree apart, so the guard cannot contain the trained 30%.
    manifest = PolicyFile.load(run).manifest
    assert (report["trained_authority"], report["drill"]["held"]) == ({"power": 0.3}, True)
    assert manifest.authority == report["authority"]
    assert manifest.authority["power"] < 0.3
    assert manifest.verdict.contained
    assert "so the file is limited to" in fixtures.ReportPage(run / "report.html").text

    cost = report["cost"]
    assert cost["retuned"] < 0.8 * cost["baseline"]
    assert report["baseline"]["gains"]["power"]["gain"] == 0.3
    assert report["retuned"]["gains"]["power"]["gain"] > 0.3
    assert sum(report["controllers"]["policy"]["cost_terms"].values()) == pytest.approx(cost["policy"])
    (transfer,), fine, polish = report["transfer"], report["stages"][1], report["polish"]
    assert transfer["on_arrival"] == pytest.approx(1 - fine["cost_before"] / fine["baseline_cost"])
    assert sum(report["contributions"].values()) == pytest.approx(
        1 - polish["cost"] / polish["baseline_cost"]
    )
    # The study is on other episodes and a coarser step, but of the same loop.
    assert report["robustness"]["cost"]["baseline"] == pytest.approx(cost["baseline"], rel=0.25)

    page = fixtures.ReportPage(run / "report.html")
    assert_self_contained(page)
    assert page.sections[0] == "verdict"
    assert {"responses", "cost", "learning", "robustness", "drill", "baseline"} <= set(page.sections)
    for text in (*report["reasons"], report["file"]["sha256"], "Rehearsed for", "0.3 <i>kW</i> per"):
        assert text in page.text
    assert f"it saves {1 - cost['retuned'] / cost['baseline']:.1%}" in page.text
    assert "script" not in {tag for tag, _ in page.tags}
    assert "<script>alert(1)</script> & oven" in page.text
    assert {
        r"temperature ($^\circ$C)",
        r"strength ($\nonsense$)",
        "power (<i>kW</i>)",
    } <= page.list_plot_texts()

    assert api.evaluate(run) == {key: value for key, value in report.items() if key != "rehearsal"}


def test_after_a_rejection_the_exported_baseline_is_accepted_and_engages(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("BUMPLESS_STATE_DIR", str(tmp_path / "state"))
    run, equipment = tmp_path / "run", tmp_path / "equipment.yaml"
    equipment.write_text("driver: simulated\n")
    engage = ["--equipment", str(equipment), "--engage", "--duration", "1", "--json"]
    scenario = fixtures.write_scenario(tmp_path, fixtures.TURNTABLE)

    assert main(["run", str(scenario), "--out", str(run)]) == 1
    output = capsys.readouterr().out
    assert "speed overshoot is" not in output
    assert "keep the baseline" in output
    assert "--baseline-only" in output
    assert "speed overshoot was not tested" in output
    page = fixtures.ReportPage(run / "report.html")
    assert_self_contained(page)
    assert page.sections[:2] == ["verdict", "baseline"]
    for text in ("0.02 * angle.error", "no transfer gap", "no polish", "varies no parameter", "from above"):
        assert text in page.text
    frames = [
        attributes["values"].split(";")
        for tag, attributes in page.tags
        if tag == "animate" and "values" in attributes
    ]
    assert len(set(frames[0])) > 10
    assert main(["deploy", str(run), *engage]) == 1

    with pytest.raises(InputError, match="export --baseline-only"):
        api.evaluate(run, baseline_only=True)
    shutil.copy(run / "policy.onnx", run / "baseline.onnx")
    with pytest.raises(InputError, match="manifest algorithm is"):
        api.evaluate(run, baseline_only=True)

    before = {name: (run / name).read_bytes() for name in ("policy.onnx", "report.json", "report.html")}
    assert main(["export", str(run), "--baseline-only"]) == 0
    assert main(["deploy", str(run / "baseline.onnx"), *engage]) == 1
    assert main(["evaluate", str(run), "--baseline-only"]) == 0
    assert before == {name: (run / name).read_bytes() for name in before}
    baseline_report = json.loads((run / "baseline-report.json").read_text())
    assert baseline_report["cost"]["policy"] == pytest.approx(baseline_report["cost"]["baseline"], rel=1e-4)
    assert (baseline_report["drill"], baseline_report["stages"]) == (None, [])
    assert "ACCEPTED: the baseline alone" in fixtures.ReportPage(run / "baseline-report.html").text
    capsys.readouterr()
    assert main(["deploy", str(run / "baseline.onnx"), *engage]) == 0
    assert json.loads(capsys.readouterr().out)["states"]["active"] > 10

    run_directory = RunDirectory(run)
    run_directory.write_inputs(run_directory.load_scenario(), {})
    assert not list(run.glob("baseline*"))
