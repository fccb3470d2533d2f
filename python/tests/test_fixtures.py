"""Tracked roots that earlier code wrote go on to the straight run's model."""

import shutil
from pathlib import Path

import pytest
import stepkeep
from fixture_jobs import build, first_format, replace, run, second_format
from tracking import picture

FIXTURES = Path(__file__).parents[2] / "fixtures"
DIGESTS = {
    "v1-tracked": "72d336b0dadc6f37a7603e411e528d64fdec2e4c692e4f9575fe706431dfa502",
    "v2-tracked": "dd7d93f4860f21fbf3ef2cc19a6fe4da444a23b74d6009c5bfc535870337e2e7",
}


@pytest.fixture
def copy(root):
    def copy(name):
        assert stepkeep.fingerprint(FIXTURES / name) == DIGESTS[name], "never regenerate a fixture"
        assert stepkeep.load(shutil.copytree(FIXTURES / name, root)).cursor == 3
        return root

    return copy


def by_hand():
    model = build()
    model[2].half()
    return model


def test_first_format_with_a_module_that_is_rebuilt_by_hand(tmp_path, copy):
    root, straight = copy("v1-tracked"), picture(run(tmp_path / "straight", build(), first_format))
    with pytest.raises(stepkeep.Mismatch, match=r"2\.1\.weight: checkpoint has F16"):
        run(root, build(), first_format)
    for _ in range(2):
        assert picture(run(root, by_hand(), first_format, strict=True)) == straight


def test_first_format_with_rebuild(tmp_path, copy):
    def rebuild(step):
        if step.index == 2:
            step.module.half()

    root, straight = copy("v1-tracked"), picture(run(tmp_path / "straight", build(), first_format))
    for _ in range(2):
        assert picture(run(root, build(), first_format, rebuild=rebuild, strict=True)) == straight


def test_second_format(tmp_path, copy):
    keywords = {"rebuild": replace, "strict": True}
    straight = run(tmp_path / "straight", build(), second_format, **keywords)
    resumed = run(copy("v2-tracked"), build(), second_format, **keywords)
    assert picture(resumed) == picture(straight)
    assert resumed[0][1].bits == 8
    assert resumed[0][1].row.data_ptr() == resumed[0][1].weight[1].data_ptr()
