"""One root, carried on by Python, then Rust, then Python."""

import math
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
import stepkeep
import torch


def test_rust_resumes_what_python_wrote_and_python_what_rust_wrote(root):
    def attempt():
        identity = {"shape": (2, 3), "quantization": {"bits": 4}}
        return stepkeep.Run(root, 3, identity, rng=False)

    with pytest.raises(stepkeep.Stopped), attempt() as run:
        for _ in run:
            run.state.update(done=1, seed=2**128 - 1, loss=(-0.0, None), counts={-5: True})
            run.state["from_torch"] = torch.arange(6.0).view(3, 2).T
            run.state["from_numpy"] = np.array([1, -2], "i2")
            run.artifacts["python"] = {"w": torch.ones(1, dtype=torch.bfloat16)}
            run.request_stop()

    # The same packages as in scripts/test, so that nothing is compiled again.
    cargo = "cargo test --locked -p stepkeep -p quantize --test python_exchange -- --ignored"
    rust = subprocess.run(
        cargo.split(),
        cwd=Path(__file__).parents[2],
        env=os.environ | {"STEPKEEP_TEST_ROOT": str(root)},
        capture_output=True,
        text=True,
    )
    assert "ok. 1 passed" in rust.stdout, rust.stdout + rust.stderr

    with attempt() as run:
        state = run.state
        assert (run.cursor, state["done"], state["seed"]) == (2, 2, 2**128 - 1)
        assert state["loss"] == (math.inf, "from Rust")
        assert state["from_torch"].tolist() == [[0, 2, 4], [9, 3, 5]]
        assert repr(state["from_numpy"]) == repr(np.array([8, -2], "i2"))
        assert run.artifacts["rust"].tensors()["w"].tolist() == [-1, 7]
        for step in run:
            step.skip()
