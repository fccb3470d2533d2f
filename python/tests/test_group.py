"""A group with no backend for the CPU, such as NCCL's. Its ranks are threads here."""

from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import stepkeep
import torch
import torch.distributed as dist
from stepkeep._loop.group import Group

RANKS = 3


@pytest.fixture
def store(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setattr(dist, "get_backend_config", lambda group: "cuda:nccl")
    return dist.HashStore()


def on_ranks(work, *arguments):
    with ThreadPoolExecutor(RANKS) as pool:
        return list(pool.map(work, *arguments))


@pytest.fixture
def groups(store):
    """Each refuses a collective on the CPU, as NCCL does."""

    def join(rank):
        group = dist.ProcessGroup(store, rank, RANKS)
        backend = dist.ProcessGroupGloo(store, rank, RANKS, timedelta(seconds=60))
        group._register_backend(torch.device("cuda"), group.BackendType.GLOO, backend)
        return group

    return on_ranks(join, range(RANKS))


def attempt(root, group, identity=None, fail_at=None):
    try:
        with stepkeep.Run(root, 4, identity, group=group, background=False) as run:
            resumed = run.cursor
            for step in run:
                if (group.rank(), step.index) == fail_at:
                    raise MemoryError("no room")
                run.state["sum"] = run.state.get("sum", 0) + group.rank()
        return resumed
    except (stepkeep.RankFailed, MemoryError) as error:
        return str(error)


def test_ranks_fail_and_resume_together_through_the_store(root, groups):
    failed = "rank 1 failed: MemoryError: no room"
    outcomes = on_ranks(lambda group: attempt(root, group, {"bits": 4}, (1, 2)), groups)
    assert outcomes == [failed, "no room", failed]
    identity = stepkeep.load(root / "rank-0").identity
    assert on_ranks(lambda group: attempt(root, group, identity), groups) == [2] * RANKS
    assert [stepkeep.load(root / f"rank-{r}").state["sum"] for r in range(RANKS)] == [0, 4, 8]


def test_messages_arrive_in_order_and_leave_the_store(store, groups):
    members = [Group(group) for group in groups]
    on_ranks(Group.rendezvous, members)
    keys, messages = store.num_keys(), [b"", b"\0\xff", bytes(5000)]
    for _ in range(20):
        assert on_ranks(Group.all_gather, members, messages) == [messages] * RANKS
    # A rank that had to wait may have said so.
    assert store.num_keys() <= keys + RANKS


def test_rank_that_never_comes_is_named_at_the_timeout(groups):
    members = [Group(group) for group in groups]
    on_ranks(Group.rendezvous, members)

    def wait(rank):
        groups[rank]._get_backend(torch.device("cuda")).options._timeout = timedelta(seconds=0.3)
        with pytest.raises(stepkeep.RankFailed, match=r"timeout of 0\.3 s") as error:
            members[rank].all_gather(b"")
        return error.value.rank

    assert on_ranks(wait, [0, 2]) == [1, 1]
