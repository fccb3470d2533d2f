"""An identity that comes from a command line, or back from a file."""

import argparse
import datetime as dt
import json
from pathlib import Path

import pytest
import stepkeep
import yaml


def cursor_at_start(root, identity):
    with stepkeep.Run(root, 1, identity) as run:
        cursor = run.cursor
        for step in run:
            step.skip()
    return cursor


def quantize(flags):
    pass


def prune(flags):
    pass


def parse(line):
    parser = argparse.ArgumentParser()
    parser.add_argument("--model", type=Path)
    commands = parser.add_subparsers()
    for command in (quantize, prune):
        commands.add_parser(command.__name__).set_defaults(func=command)
    return parser.parse_args(line.split())


def test_flags_are_an_identity_and_their_subcommand_counts(root):
    assert [cursor_at_start(root, parse("--model m quantize")) for _ in range(2)] == [0, 1]
    assert stepkeep.load(root).identity == {"model": "m", "func": f"{__name__}.quantize"}
    with pytest.raises(stepkeep.Mismatch) as error:
        cursor_at_start(root, parse("--model m prune"))
    assert list(error.value.differences) == ["func"]
    with pytest.raises(stepkeep.Invalid, match=r'identity\["flags"\]\["func"\] is a lambda'):
        cursor_at_start(root, {"flags": argparse.Namespace(func=lambda flags: None)})


SETTINGS = {
    "bits by layer": {0: 4, 10: 8, 0.5: 2, 1e-7: 3},
    "shape": (2, (3, None)),
    "numbers": [1, 1.0, -0.0, 1e-5, 1e22, 2**200, float("inf")],
    "texts": ["1", "null", "2027-01-02"],
    "when": [dt.date(2027, 1, 2), dt.datetime(2027, 1, 2, 3, 4, 5, 6, dt.UTC)],
}

TRIPS = {
    "json": lambda identity: json.loads(json.dumps(identity, default=str)),
    "yaml": lambda identity: yaml.safe_load(yaml.safe_dump(identity, sort_keys=False)),
}


@pytest.mark.parametrize("trip", TRIPS.values(), ids=TRIPS)
def test_identity_survives_a_trip_through_a_file(root, trip):
    assert cursor_at_start(root, SETTINGS) == 0
    assert cursor_at_start(root, trip(SETTINGS)) == 1


@pytest.mark.parametrize("trip", TRIPS.values(), ids=TRIPS)
def test_loaded_identity_resumes_its_root(root, trip):
    more = {"flags": parse("--model m prune"), "set": {9, 10, "a"}, "keys": {None: 1, True: 2}}
    cursor_at_start(root, SETTINGS | more)
    identity = stepkeep.load(root).identity
    assert identity["keys"] == {"None": 1, "True": 2} and identity["set"] == ["a", 10, 9]
    assert cursor_at_start(root, identity) == cursor_at_start(root, trip(identity)) == 1


def test_whole_float_is_another_setting_than_its_int(root):
    cursor_at_start(root, {"keep": 1.0})
    with pytest.raises(stepkeep.Mismatch):
        cursor_at_start(root, {"keep": 1})


@pytest.mark.parametrize("trip", TRIPS.values(), ids=TRIPS)
@pytest.mark.parametrize("trip_comes_first", [False, True])
def test_keys_and_nan_match_however_a_file_spells_them(root, trip, trip_comes_first):
    inf, nan = float("inf"), float("nan")
    given = {"keys": {None: 0, True: 1, False: 2, inf: 3, -inf: 4, nan: 5}, "nan": [nan, -nan]}
    attempts = [trip(given), given] if trip_comes_first else [given, trip(given)]
    assert [cursor_at_start(root, identity) for identity in attempts] == [0, 1]


def test_two_spellings_in_one_map_are_two_keys(root):
    both = {"true": 1, "True": 1, "null": 2}
    assert [cursor_at_start(root, both) for _ in range(2)] == [0, 1]
    for other in ({"true": 1, "null": 2}, {"True": 1, "null": 2}, {"true": 1, "True": 1, None: 3}):
        with pytest.raises(stepkeep.Mismatch) as error:
            cursor_at_start(root, other)
        assert len(error.value.differences) == 1
