"""The keys file, its reloading, and the limits that are kept for each tenant."""

import asyncio
import hashlib
import threading
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tgi_server.config.groups import ServerConfig
from tgi_server.entrypoints.http.api_keys import ApiKeys
from tgi_server.entrypoints.http.keys_file import KeysFileError, key_digest, parse_keys_file
from tgi_server.frontend import tenants
from tgi_server.frontend.admission import Budget
from tgi_server.frontend.tokenizer_pool import TokenizerPool
from tgi_server.protocol.errors import ConfigError, OverloadedError

KEY, OTHER = "s3cret-0123456789abcdef", "s3cret-fedcba9876543210"
FILE = f"""\
# The teams.
search:
  keys: [{KEY}, sha256:{hashlib.sha256(b"short").hexdigest().upper()}]
  max_concurrent_requests: 4
  tokens_per_minute: 60_000
2024:
  keys: {OTHER}
suspended:
  keys: []
default:
  tokens_per_minute: "100"
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_file_is_read_as_it_was_meant(encoding, newline):
    keys = parse_keys_file(FILE.strip().replace("\n", newline).encode(encoding), ["flag"])
    names = {KEY: "search", "short": "search", OTHER: "2024", "flag": "default"}
    assert keys.tenants == {key_digest(key.encode()): name for key, name in names.items()}
    none = (None, None)
    assert keys.limits == {"search": (4, 60000), "2024": none, "suspended": none, "default": (None, 100)}


@pytest.mark.parametrize(
    "key",
    [
        "0123456701234567",
        "0x1234567890abcdef",
        "1234567890123e45",
        "1_000_000_000_000",
        "2024-01-01T10:00:00",
    ],
)
def test_a_key_that_looks_like_a_number_stays_text(key):
    assert parse_keys_file(f"no:\n  keys: {key}".encode()).tenants == {key_digest(key.encode()): "no"}


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("", "it is empty"),
        ("# nothing yet", "it is empty"),
        (KEY, "line 1: expected names"),
        (f"a: {KEY}", "line 1: expected `keys`"),
        (f"{KEY}: a", "line 1: expected `keys`"),
        (f"a:\n  {KEY}: 1", "line 2: the only fields"),
        (f"a:\n\tkeys: {KEY}", "line 2: it is not valid YAML"),
        (f"a:\n  keys: *{KEY}", "line 2: it is not valid YAML"),
        (f"a:\n  keys: &{KEY}", "line 2: a key must"),
        (f"a:\n  keys: {KEY}, {OTHER}", "line 2: a key must"),
        ("a:\n  keys: s3cret", "line 2: a key must"),
        ("a:\n  keys: sha256:s3cret", "64 hexadecimal"),
        (f"a:\n  keys: sha256:{hashlib.sha256().hexdigest()}", "an empty key"),
        ("a:\n  tokens_per_minute: 1", "line 1: this name has no `keys`"),
        (f"a:\n  keys: {KEY}\n  tokens_per_minute: 0", "line 3: a limit must"),
        (f"a:\n  keys: {KEY}\n  tokens_per_minute: 60,000", "line 3: a limit must"),
        (f"a:\n  keys: {KEY}\na:\n  keys: {OTHER}", "line 3: this is given twice"),
        (f"a:\n  keys: {KEY}\nb:\n  keys: {KEY}", "line 4: another name"),
        (f"a b:\n  keys: {KEY}", "line 1: a name must"),
        (f"{KEY}:\n  keys: {KEY}", "must not contain its key"),
        ("a: \0", "not YAML text"),
    ],
)
def test_a_mistake_is_refused_by_its_line_and_quotes_no_key(text, problem):
    with pytest.raises(KeysFileError, match=problem) as refusal:
        parse_keys_file(text.encode())
    assert "s3cret" not in str(refusal.value)
    assert refusal.value.__context__ is None


@pytest.mark.parametrize("name", ["", "absent.yaml"])
def test_a_server_does_not_start_without_its_file(name):
    with pytest.raises(ConfigError, match="--api-keys-file cannot be used: there is no such"):
        ApiKeys(ServerConfig(api_keys_file=name))


def test_a_reload_follows_a_swapped_link_and_survives_any_broken_file(tmp_path, caplog):
    def poll(times=2):
        for _ in range(times):
            asyncio.run(keys.poll())
        return keys.name_of(KEY.encode()), keys.name_of(OTHER.encode())

    link, first, second = (tmp_path / name for name in ("keys.yaml", "first", "second"))
    first.write_text(f"a: {{keys: {KEY}}}")
    second.write_text(f"a: {{keys: {OTHER}, tokens_per_minute: 5}}")
    link.symlink_to(first)
    keys = ApiKeys(ServerConfig(api_keys_file=str(link)))
    tenant = keys.tenants["a"]
    for broken in "", "a:\n  keys: s3c", f"a: {{keys: {OTHER}":
        first.write_text(broken)
        assert poll(4) == ("a", None)
    link.unlink()
    assert poll() == ("a", None)
    assert caplog.text.count("the previous keys stay in force") == 4
    assert "s3c" not in caplog.text
    link.symlink_to(second)
    assert poll(1) == ("a", None)  # it may be half written
    assert poll(1) == (None, "a")
    assert (keys.tenants["a"], tenant.tokens_per_minute) == (tenant, 5)


@given(limit=st.integers(1, 10**7), excess=st.integers(0, 10**6))
def test_retry_after_is_the_first_second_at_which_the_tokens_are_back(limit, excess):
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tenants, "time", clock)
        tenant = tenants.Tenant("a")
        tenant.set_limits(None, limit)
        clock.now = 3600.0  # an idle hour saves up no more than a minute's worth
        tenant.charge(prompt_tokens=limit, generated_tokens=excess)
        with pytest.raises(OverloadedError) as refusal:
            tenant.check_tokens()
        clock.now += refusal.value.retry_after - 1
        with pytest.raises(OverloadedError):
            tenant.check_tokens()
        clock.now += 1.001
        tenant.check_tokens()


def test_a_full_budget_still_gives_another_tenant_its_share():
    budget = Budget(4)
    budget.take(4, "a")
    budget.take(1, "b")
    budget.take(1, "b")
    budget.release(1, "a")
    for tenant in "ab":
        with pytest.raises(OverloadedError):
            budget.take(1, tenant)
    budget.release(2, "b")
    budget.take(1, "a")
    assert budget.taken == 4


def test_tokenizing_does_not_wait_for_another_tenants_backlog():
    async def main():
        pool, order, gate = TokenizerPool(1), [], threading.Event()
        work = [pool.run(0, gate.wait, "a")]
        work += [pool.run(0, lambda name=name: order.append(name), name) for name in "aaaab"]
        done = asyncio.gather(*work)
        await asyncio.sleep(0)
        gate.set()
        await done
        return order

    assert asyncio.run(main()).index("b") <= 1
