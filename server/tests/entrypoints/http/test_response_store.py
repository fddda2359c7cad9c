"""The store behind `previous_response_id`: its bound, its order of eviction and its owners."""

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tgi_server.entrypoints.http.errors import NotStoredError, PreviousResponseError
from tgi_server.entrypoints.http.openai.responses.reply import initial_response
from tgi_server.entrypoints.http.openai.responses.schema import Item, ResponsesRequest
from tgi_server.entrypoints.http.openai.responses.store import MAX_HISTORY_BYTES, ResponseStore
from tgi_server.protocol.errors import ValidationError


def add(store, owner, text, previous_id=None):
    response = initial_response(ResponsesRequest(previous_response_id=previous_id), "model", is_stored=True)
    store.add(owner, response, [Item("message", role="user", content=text)])
    return response.id


def is_stored(store, owner, response_id):
    try:
        return msgspec.json.decode(store.response(owner, response_id))["id"] == response_id
    except NotStoredError:
        return False


@given(st.lists(st.tuples(st.sampled_from("ab"), st.integers(0, 9000), st.integers(0, 9)), max_size=40))
@settings(max_examples=40)
def test_the_store_keeps_its_bound_and_every_stored_response_can_be_continued(steps):
    store, histories = ResponseStore(20_000), {}
    for owner, size, pick in steps:
        own = [None, *(key for who, key in histories if who == owner and is_stored(store, owner, key))]
        previous_id = own[pick % len(own)]
        response_id = add(store, owner, "x" * size, previous_id)
        histories[owner, response_id] = [*histories.get((owner, previous_id), ()), size]
        assert store.used_bytes <= 20_000
        assert not is_stored(store, "b" if owner == "a" else "a", response_id)
    for (owner, response_id), sizes in histories.items():
        if is_stored(store, owner, response_id):
            assert [len(item.content) for item in store.history(owner, response_id)] == sizes


def test_a_conversation_takes_space_linear_in_its_length():
    store, last = ResponseStore(), None
    for _ in range(100):
        last = add(store, "a", "x" * 10_000, last)
    assert len(store.history("a", last)) == 100
    assert store.used_bytes < 100 * 12_000


def test_a_busy_key_evicts_its_own_least_recently_used_responses():
    store = ResponseStore(20_000)
    quiet, used, unused = (add(store, owner, "x" * 1000) for owner in ("quiet", "busy", "busy"))
    for _ in range(50):
        store.history("busy", used)
        add(store, "busy", "x" * 1000)
    assert is_stored(store, "quiet", quiet)
    assert is_stored(store, "busy", used)
    assert not is_stored(store, "busy", unused)


def test_a_conversation_that_lost_a_response_is_refused_and_not_shortened():
    store = ResponseStore()
    second = add(store, "a", "Two", first := add(store, "a", "One"))
    store.delete("a", first)
    with pytest.raises(PreviousResponseError, match="no longer stored"):
        store.history("a", second)
    store.delete("a", second)
    assert store.used_bytes == 0


def test_references_cannot_multiply_an_item_without_bound():
    store = ResponseStore()
    [item] = store.input_items("a", add(store, "a", "x" * (MAX_HISTORY_BYTES // 32)))
    with pytest.raises(ValidationError, match=f"at most {MAX_HISTORY_BYTES} bytes"):
        list(map(store.item_finder("a"), [item.id] * 32))
