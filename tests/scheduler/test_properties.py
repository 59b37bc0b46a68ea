from collections import Counter
from copy import deepcopy
from dataclasses import replace

from hypothesis import given, settings
from hypothesis import strategies as st

from muster.scheduler import most_that_could_start, plan
from muster.scheduler.snapshot import Holding
from tests.scheduler.builders import held, job, node, role, snapshot

LEAVES, OWNERS = st.sampled_from(["a.x", "a.y", "b"]), st.sampled_from(["ada", "bob"])
LIMITS = st.dictionaries(st.sampled_from(["cpu", "gpu", "fpga"]), st.integers(2, 12), max_size=2)
QUEUE = st.fixed_dictionaries({}, optional={"max": LIMITS, "user_max": LIMITS, "max_jobs": st.integers(1, 4)})
NODE = st.builds(
    node,
    gpu=st.integers(2, 8),
    fpga=st.integers(0, 2),
    cpu=st.integers(4, 16),
    busy=st.sets(st.integers(0, 7), max_size=2),
    external=st.dictionaries(st.integers(0, 7), st.just("grace"), max_size=1),
    used=st.fixed_dictionaries({"cpu": st.integers(0, 4)}),
    up=st.sampled_from([True, True, True, False]),
)
SIZE = st.fixed_dictionaries(
    {"cpu": st.integers(1, 3)}, optional={"gpu": st.integers(1, 3), "fpga": st.just(1)}
)


@st.composite
def requests(draw):
    sizes = draw(st.lists(SIZE, min_size=1, max_size=2))
    roles = [role(f"r{number}", draw(st.integers(1, 3)), **size) for number, size in enumerate(sizes)]
    return job(*roles, queue=draw(LEAVES), owner=draw(OWNERS), priority=draw(st.integers(0, 1)))


@st.composite
def snapshots(draw):
    nodes = [replace(one, name=f"n{n}") for n, one in enumerate(draw(st.lists(NODE, min_size=1, max_size=4)))]
    kinds = draw(st.lists(requests(), min_size=1, max_size=5))
    return snapshot(
        nodes,
        *draw(st.lists(st.sampled_from(kinds), min_size=3, max_size=12)),
        queues={path: draw(QUEUE) for path in ("a", "a.x", "a.y", "b")},
        holdings=draw(st.lists(st.builds(held, LEAVES, OWNERS, gpu=st.integers(0, 4)), max_size=2)),
    )


def total(amounts):
    return sum(map(Counter, amounts), Counter())


def check_nodes(state, members):
    nodes = {one.name: one for one in state.clusters["lab"].nodes}
    for name in {member.node for member in members}:
        host, guests = nodes[name], [member for member in members if member.node == name]
        assert host.up
        assert host.used["cpu"] + sum(guest.size["cpu"] for guest in guests) <= host.capacity["cpu"]
        given_out = Counter(
            (kind, a) for guest in guests for kind, some in guest.devices.items() for a in some
        )
        free = Counter((d.kind, d.address) for d in host.devices if not d.allocated and not d.external_user)
        assert given_out <= free
    for member in members:
        wanted = {kind: amount for kind, amount in member.size.items() if kind != "cpu"}
        assert {kind: len(addresses) * 1000 for kind, addresses in member.devices.items()} == wanted


def check_quota(state, new):
    for path, queue in state.queues.items():
        below = [h for h in [*state.holdings, *new] if f"{h.queue}.".startswith(f"{path}.")]
        for holding in (h for h in new if h in below):
            everyone = total(h.resources for h in below)
            owner = total(h.resources for h in below if h.owner == holding.owner)
            for resource in holding.resources:
                assert everyone[resource] <= queue.max.get(resource, float("inf"))
                assert owner[resource] <= queue.user_max.get(resource, float("inf"))
            assert queue.max_jobs is None or sum(h.jobs for h in below) <= queue.max_jobs


@settings(max_examples=150, deadline=None, database=None)
@given(snapshots())
def test_a_plan_breaks_no_rule(state):
    untouched = deepcopy(state)
    result = plan(state)
    assert state == untouched

    classes = {one.id: waiting for waiting in state.waiting for one in waiting.jobs}
    new = []
    for start in result.starts:
        request = classes.pop(start.job).request
        whole_gang = [(r.name, index, r.size) for r in request.roles for index in range(r.replicas)]
        assert [(member.role, member.index, member.size) for member in start.members] == whole_gang
        new.append(Holding(request.queue, request.owner, 1, total(member.size for member in start.members)))
    check_nodes(state, [member for start in result.starts for member in start.members])
    check_quota(state, new)

    assert set(result.waits) == {waiting.id for waiting in classes.values()}
    for blockers in result.waits.values():
        assert blockers
        # With every job listed, none is left waiting that could have started.
        assert "behind" not in {blocker.kind for blocker in blockers}

    most = most_that_could_start(state, [(waiting.request, waiting.count) for waiting in state.waiting])
    shortened = [replace(one, jobs=one.jobs[:n]) for one, n in zip(state.waiting, most, strict=True)]
    assert plan(replace(state, waiting=shortened)) == result
