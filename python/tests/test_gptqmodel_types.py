"""Kills and resumes a tiny model of each type that GPTQModel and transformers both know.

    scripts/test matrix python/tests/test_gptqmodel_types.py

The plug-in admits a type with a method if, and only if, it passes here.
"""

import csv
import os
import re
from functools import partial
from pathlib import Path

import pytest
from gptq_attempts import (
    assert_same_output,
    attempts,
    build,
    job,
    kill_everywhere,
    last_line,
    layers,
)
from stepkeep.gptqmodel import _types

os.environ["GPTQMODEL_CPU_WORKERS"] = "2"

from gptq_models import known_types


def admit(model_type, method, call):
    """As the plug-in would if this case had passed."""
    _types.FAILED.clear()
    _types.PASSED[method] = frozenset([model_type])


def calibrated_layers(folder):
    """A layer that ignored its inputs, or got only NaN, would agree with any resume."""
    if not (log := folder / "out/quant_log.csv").exists():
        return set()
    rows = csv.DictReader(log.read_text().splitlines())
    return {row["layer"] for row in rows if re.fullmatch(r"[\d.]+", row["loss"])}


def trial(model_type, method, folder):
    """The outcome and its cause. It is `untried` if stock GPTQModel gives nothing to compare."""
    source, straight, resumed = folder / "model", folder / "straight", folder / "resumed"
    if (built := attempts.run(build, model_type, source)).code:
        return "untried", f"no model: {last_line(built)}"
    if (stock := attempts.run(job, source, straight, method=method)).code:
        return "untried", f"stock fails: {last_line(stock)}"
    if len(calibrated_layers(straight)) < 2:
        return "untried", "stock calibrates under two layers"
    keywords = {"install": {}, "before": partial(admit, model_type, method), "method": method}
    try:
        kill_everywhere(source, resumed, layers(stock), **keywords)
        assert_same_output(resumed, straight)
    except AssertionError as error:
        return "failed", str(error)
    return "passed", ""


@pytest.mark.matrix
@pytest.mark.parametrize("method", _types.PASSED)
@pytest.mark.parametrize("model_type", known_types())
def test_type_is_admitted_if_it_resumes(model_type, method, tmp_path):
    outcome, cause = trial(model_type, method, tmp_path)
    print(f"{model_type} with {method}: {outcome}: {cause}")
    assert (model_type in _types.PASSED[method]) == (outcome == "passed"), cause
    assert ((model_type, method) in _types.FAILED) == (outcome == "failed"), cause


def test_page_lists_every_type_as_the_plugin_treats_it():
    page = (Path(__file__).parents[2] / "docs/how-to/gptqmodel.md").read_text()

    def listed(heading):
        section = page.partition(f"### {heading}\n")[2].partition("\n#")[0]
        return set(re.findall(r"`([\w-]+)`", "".join(re.findall(r"^\|[^|]*", section, re.M))))

    gptq, awq = _types.PASSED["gptq"], _types.PASSED["awq"]
    failed = {model_type for model_type, _ in _types.FAILED}
    assert (listed("GPTQ and AWQ"), listed("GPTQ only")) == (gptq & awq, gptq - awq)
    assert listed("Refused") == failed
    assert listed("Not tried") == set(known_types()) - gptq - failed
