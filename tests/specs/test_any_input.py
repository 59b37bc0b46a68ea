"""Whatever is sent, a document is either refused in words that can be shown, or can be stored."""

import json
from copy import deepcopy

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from muster.specs.clusters import DeclaredClusterSpec
from muster.specs.errors import Refusal
from muster.specs.job import JobSpec
from muster.specs.queues import QueuesDocument
from tests.specs.support import load
from tests.specs.test_clusters import LAB
from tests.specs.test_job import FULL
from tests.specs.test_queues import TREE

VALID = {
    JobSpec: load(FULL),
    QueuesDocument: load(TREE),
    DeclaredClusterSpec: load(LAB) | {"name": "lab", "submitter": "local"},
}
AWKWARD = ["\ud800", "a\0", "", " ", "9" * 5000, "1e999", "\u0663", "-0", "a\n", "[key]"]
TEXT = st.text(max_size=8) | st.sampled_from([*AWKWARD, "name", "gpu", "1Gi", "2h"])
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | TEXT,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXT, inner, max_size=3),
    max_leaves=4,
)


def places(data):
    """Every container in the data, with each of its keys."""
    if isinstance(data, dict | list):
        for key in list(data) if isinstance(data, dict) else range(len(data)):
            yield data, key
            yield from places(data[key])


def check(model, data):
    try:
        document = model.parse(data)
    except Refusal as refusal:
        shown = [str(problem) for problem in refusal.problems]
    else:
        shown = []
        assert model.parse(json.loads(json.dumps(document.as_data(), allow_nan=False))) == document
    assert all(text.isprintable() and text.endswith((".", "?", "train.py")) for text in shown), shown


@pytest.mark.parametrize("model", VALID)
@settings(max_examples=150, deadline=None)
@given(data=st.data(), value=JSON)
def test_any_value_at_any_place(model, data, value):
    holder = [deepcopy(VALID[model])]
    spots = list(places(holder))
    container, key = spots[data.draw(st.integers(0, len(spots) - 1))]
    container[key] = value
    check(model, holder[0])


@pytest.mark.parametrize("model", VALID)
def test_awkward_text_as_every_value_and_every_key(model):
    holder = [deepcopy(VALID[model])]
    for container, key in list(places(holder)):
        original = container[key]
        for text in AWKWARD:
            container[key] = text
            check(model, holder[0])
            container[key] = original
            if isinstance(container, dict):
                container[text] = original
                check(model, holder[0])
                del container[text]
