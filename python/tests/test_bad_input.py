"""Bad input gets a `stepkeep.Error` that names the argument, and never another library's error."""

import inspect
import math
import os
import re
import subprocess
import sys
import warnings
from datetime import UTC, datetime, timedelta
from pathlib import Path

import numpy as np
import pytest
import stepkeep
import torch
from stepkeep._plugin import Host, Jobs
from stepkeep._values import registry
from stepkeep.testing import check_resume
from stepkeep.usage import Sampler
from stepkeep.workers import Board, Watchdog

with warnings.catch_warnings(action="ignore"):
    QUANTIZED = torch.quantize_per_tensor(torch.ones(2), 0.1, 0, torch.qint8)
TEXTS = ["", "gpu", "cuda:99", "a\ud800", "a\udcff", "a\0"]
ODD = [
    *TEXTS,
    *map(Path, TEXTS[3:]),
    *(None, True, -1, 0, 2**64, 10**400, 1.5, math.nan, math.inf, b"x", object()),
    *(datetime.min, datetime.max, datetime.max.replace(tzinfo=UTC), timedelta.min, timedelta.max),
    *(torch.tensor(1.5), torch.ones(2), torch.ones((), device="meta"), torch.ones(2).to_sparse()),
    *(QUANTIZED, np.array(1.5), np.ones(2), np.array([None]), [None], ["a\ud800"], {"a\ud800": 1}),
]


@pytest.fixture(autouse=True)
def surroundings(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(registry, "by_type", {})
    monkeypatch.setattr(registry, "by_name", {})


def new_root():
    return f"root-{len(os.listdir())}"


def loop(body=lambda run, step: None, **keywords):
    """Runs a job, by default of one step in a new root, and returns the root."""
    keywords = {"root": new_root(), "steps": 1, "watch": False} | keywords
    with stepkeep.Run(**keywords) as run:
        for step in run:
            step.skip()
            body(run, step)
    return keywords["root"]


def saved():
    def body(run, step):
        run.state["w"], run.artifacts["w"] = torch.ones(2), {"w": torch.ones(2)}

    return loop(body, root="saved")


def entered(call, **keywords):
    with stepkeep.Run(new_root(), watch=False, **keywords) as run:
        call(run)


def on_board(call):
    with Board(1) as board:
        call(board)


def tracked(call):
    def body(run):
        call(run.track_changes(torch.nn.Linear(1, 1)))

    entered(body, steps=1)


def install(root="ckpt", **keywords):
    Jobs(Host("pytest", works=pytest.__version__), root, **keywords)


class Box:
    pass


# Each key begins with a pattern for how the error names the argument.
CALLS = {
    **{
        f"{name} of Run": lambda v, name=name: loop(**{name: v})
        for name in inspect.signature(stepkeep.Run).parameters
        if name not in ("per_rank", "progress")
    },
    "path in per_rank": lambda v: loop(per_rank=v),
    "steps in a list": lambda v: loop(steps=[v]),
    "identity key": lambda v: loop(identity={v if is_key(v) else "k": 1}),
    "identity value": lambda v: loop(identity={"k": v}),
    "devices|CUDA pool": lambda v: loop(devices={"quantize": v}),
    "device_map target": lambda v: loop(device_check="any", device_map={"cuda:0": v}),
    "steps of start": lambda v: entered(lambda run: run.start(v)),
    "identity of start": lambda v: entered(lambda run: run.start(1, v)),
    "boundary step": lambda v: loop(lambda run, step: run.boundary(v)),
    "quiesce": lambda v: loop(lambda run, step: run.boundary(step, v)),
    "state": lambda v: loop(lambda run, step: setattr(run, "state", v)),
    "state value": lambda v: loop(lambda run, step: run.state.update(k=v)),
    "state key": lambda v: loop(lambda run, step: run.state.update({v if is_key(v) else 0: 1})),
    "artifact name": lambda v: loop(lambda run, step: run.artifacts.__setitem__(v, b"")),
    "artifact|read|open|tensor value": lambda v: loop(lambda run, step: run.artifacts.update(k=v)),
    "artifact tensor": lambda v: loop(lambda run, step: run.artifacts.update(k={"w": v})),
    "defer": lambda v: loop(lambda run, step: run.defer(v)),
    "loss": lambda v: loop(lambda run, step: step.log(loss=v)),
    "name logged": lambda v: loop(lambda run, step: run.log(**{str(v): 1})),
    "phase of tick": lambda v: loop(lambda run, step: run.tick(v)),
    "device of device_for": lambda v: loop(lambda run, step: run.device_for(v)),
    "track model": lambda v: entered(lambda run: run.track(v), steps=1),
    "track changes": lambda v: entered(lambda run: run.track_changes(v), steps=1),
    "step with no module": lambda v: entered(lambda run: run.track(torch.nn.ReLU()), steps=[v]),
    "rebuild": lambda v: entered(lambda run: run.track(torch.nn.ReLU(), rebuild=v), steps=[""]),
    "count of load": lambda v: tracked(lambda tracker: tracker.load(v)),
    "name of compare": lambda v: tracked(lambda tracker: tracker.compare(v)),
    "root|checkpoint of load": stepkeep.load,
    "device of load": lambda v: stepkeep.load(saved(), v).state,
    "device of tensors": lambda v: stepkeep.load(saved()).artifacts["w"].tensors(device=v),
    "framework": lambda v: stepkeep.load(saved()).artifacts["w"].tensors(v),
    "path|fingerprint of fingerprint": stepkeep.fingerprint,
    "Frozen": stepkeep.Frozen,
    "root|checkpoint of fork": lambda v: stepkeep.fork(v, "absent", at=1),
    "new of fork": lambda v: stepkeep.fork(saved(), v, at=1),
    r"\bat\b|step of fork": lambda v: stepkeep.fork(saved(), new_root(), at=v),
    "before|step of fork": lambda v: stepkeep.fork(saved(), new_root(), before=v),
    "allow_changes of fork": lambda v: stepkeep.fork(saved(), new_root(), at=1, allow_changes=v),
    "kind": lambda v: stepkeep.Step(v, 0, "a"),
    "index of Step": lambda v: stepkeep.Step("a", v, "a"),
    "name of Step": lambda v: stepkeep.Step("a", 0, v),
    "register class": lambda v: stepkeep.register(v, "test.Box"),
    "name of register": lambda v: stepkeep.register(Box, v, vars, Box),
    "decode": lambda v: stepkeep.register(Box, "test.Box", vars, v),
    "counts": lambda v: stepkeep.split_batches("rows", counts=v),
    "job of check_resume": check_resume,
    "pid": Sampler,
    "interval of Sampler": lambda v: Sampler(interval=v),
    "held": lambda v: Sampler().set_held(v),
    "points": lambda v: Sampler().history(v),
    "units": lambda v: Sampler().window().split(units=v),
    "slots": lambda v: Board(v).close(),
    "name of Board": lambda v: Board(name=v).close(),
    "name|board of attach": Board.attach,
    "phase of a worker": lambda v: on_board(lambda board: board.register().set_phase(v)),
    "phase number": lambda v: on_board(lambda board: board.phase_number(v)),
    "job of a worker": lambda v: on_board(lambda board: board.register().start_job(v)),
    "index of a lock": lambda v: on_board(lambda board: board.register().lock_device(v)),
    "timeout": lambda v: on_board(lambda board: board.register().lock_device(timeout=v)),
    "handle": lambda v: on_board(lambda board: board.publish_device(0, size=1, handle=v)),
    "board": Watchdog,
    **{
        f"{name} of Watchdog": lambda v, name=name: Watchdog(Board.attach(None), **{name: v})
        for name in ("stall_after", "dead_after", "interval", "on_change", "on_trouble")
    },
    "root of install": install,
    "allow_unknown": lambda v: install(allow_unknown=v),
    "mirror of install": lambda v: install(new_root(), mirror=v),
}


def is_key(value):
    return value.__hash__ is not None


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("case", CALLS)
def test_odd_value_works_or_is_refused_by_name(case):
    wrong = []
    for value in ODD:
        try:
            CALLS[case](value)
        except Exception as error:
            is_ours = isinstance(error, stepkeep.Error) and type(error) is not stepkeep.Error
            is_ours &= not isinstance(error, stepkeep.InternalError)
            # Encoded, since a message that cannot be printed is no use.
            if not (is_ours and re.search(case.split()[0].encode(), str(error).encode())):
                wrong.append(f"{value!r:.40}: {error!r:.200}")
    assert not wrong, "\n".join(wrong)


@pytest.mark.parametrize(
    "call",
    [
        lambda: stepkeep.Frozen(None),
        lambda: stepkeep.Run("ckpt", stop_signals=None),
        lambda: Sampler().window().summary(units="many"),
        lambda: check_resume(None),
        lambda: loop(lambda run, step: setattr(run, "state", None)),
    ],
)
def test_wrong_type_is_still_a_type_error(call):
    with pytest.raises(TypeError) as raised:
        call()
    assert isinstance(raised.value, stepkeep.Invalid)


def test_refused_call_loses_no_step():
    def body(run, step):
        for call in (
            lambda: run.boundary(step, "wait"),
            lambda: run.artifacts.update(file=Path("a\0")),
            lambda: setattr(run, "state", 1),
        ):
            with pytest.raises(stepkeep.Invalid):
                call()
        run.state[step.name] = 1

    assert stepkeep.load(loop(body, steps=2)).state == {"0": 1, "1": 1}


def test_unusual_input_that_works_is_not_refused():
    assert stepkeep.load(loop(root="not-utf8-\udcff", steps=np.array(3))).cursor == 3
    assert stepkeep.load(saved(), "cuda:99").artifacts["w"].tensors(device=None)["w"].is_cpu


def test_input_that_torch_or_python_accept_is_not_refused():
    class Signals:
        def __getitem__(self, index):
            return ["TERM"][index]

    assert stepkeep.load(saved(), "auto").cursor == 1
    assert stepkeep.load(saved(), torch.ones(1).half()).state["w"].dtype == torch.half
    assert stepkeep.load(loop(on_event=False, stop_signals=Signals())).finished
    assert stepkeep.load(loop(steps=range(0, 2, 5))).cursor == 1


def test_error_of_the_program_passes_through_the_state_setter():
    with pytest.raises(UnicodeDecodeError):
        loop(lambda run, _: setattr(run, "state", ((b"\xff".decode(), 1) for _ in "a")))


@pytest.mark.parametrize("mistake", ["none", "track"])
def test_root_of_track_changes_is_named_as_that(mistake):
    model = torch.nn.Sequential(torch.nn.Linear(1, 1))
    with stepkeep.Run("ckpt", ["0"]) as run:
        run.track_changes(model)
        for step in run:
            step.skip()
    refusal = pytest.raises(stepkeep.Mismatch, match=r"call run\.track_changes")
    with refusal, stepkeep.Run("ckpt", ["0"]) as run:
        if mistake == "track":
            run.track(model)


def test_stop_signals_true_warns_that_it_is_no_switch():
    with pytest.warns(stepkeep.RunWarning, match="SIGHUP"):
        loop(stop_signals=True)


def test_install_refuses_retention_before_the_model_loads():
    with pytest.raises(stepkeep.Invalid, match="keep_last is 1"):
        install(keep_last=1)
    assert not os.listdir()


def test_each_error_of_the_library_has_its_class():
    Path("file").touch()
    with pytest.raises(stepkeep.Foreign):
        loop(root="file")
    with pytest.raises(stepkeep.DeviceError, match=r'state\["w"\].*cuda:99.*device="cpu"'):
        _ = stepkeep.load(saved(), "cuda:99").state
    with pytest.raises(stepkeep.DeviceError):
        loop(devices={"quantize": ["cuda:99"]})
    current = Path(saved(), "CURRENT")
    body = '{"version":999}'
    digest = (
        stepkeep.load(loop(lambda run, _: run.artifacts.update(a=body.encode())))
        .artifacts["a"]
        .digest
    )
    current.write_text(f'{{"stepkeep":{body},"blake3":"{digest}"}}')
    with pytest.raises(stepkeep.NewerFormat):
        stepkeep.load("saved")


def test_launcher_explains_every_option():
    command = [sys.executable, "-m", "stepkeep.llmcompressor", "--help"]
    text = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    options = re.split(r"^  (?=--)", text, flags=re.MULTILINE)[1:]
    assert options and [option for option in options if len(option.split()) < 6] == []
