import pytest

from tgi_benchmark.events import CompletionReader
from tgi_benchmark.results import Request, Workload

WORKLOAD = Workload(streams=1, input_tokens=5, output_tokens=3, runs=1, seed=0)
TOKEN = 'data: {"choices":[{"text":"é"}],"usage":null}\n\n'.encode()


def usage(prompt_tokens=5, completion_tokens=3, choices=b"[]"):
    template = b'data:{"choices":%b,"usage":{"prompt_tokens":%d,"completion_tokens":%d}}\r\n\r\n'
    return template % (choices, prompt_tokens, completion_tokens)


def read(*pieces):
    reader = CompletionReader()
    for second, piece in enumerate(pieces, start=1):
        reader.feed(piece, second)
    return reader.finish(WORKLOAD)


def test_times_come_from_token_events_and_counts_from_usage():
    assert read(b": keep-alive\n\n", TOKEN, TOKEN, usage(), b"data: [DONE]\n\n") == Request(
        first_token_seconds=2, last_token_seconds=3, input_tokens=5, output_tokens=3, longest_pause_seconds=1
    )


def test_a_chats_role_alone_is_not_its_first_token():
    role = b'data: {"choices":[{"delta":{"role":"assistant","content":""}}]}\n\n'
    assert read(role, TOKEN, usage()).first_token_seconds == 2


def test_usage_may_come_with_the_last_token():
    request = read(TOKEN, usage(choices=b'[{"text":"a"}]'))
    assert request.error is None
    assert request.last_token_seconds == 2
    assert request.output_tokens == 3


def test_the_network_may_cut_the_stream_anywhere():
    request = read(*(bytes([byte]) for byte in TOKEN + usage()))
    assert request.error is None
    assert request.output_tokens == 3


@pytest.mark.parametrize(
    ("pieces", "reason"),
    [
        ([TOKEN, usage(completion_tokens=2)], "2 output tokens, not 3"),
        ([TOKEN, usage(completion_tokens=4)], "4 output tokens, not 3"),
        ([TOKEN, usage(prompt_tokens=6)], "6 prompt tokens, not 5"),
        ([TOKEN, TOKEN, TOKEN], "without usage"),
        ([b"<html>Welcome</html>\n"], "no token events"),
        ([TOKEN, b'data: {"error":"no memory"}\n\n'], "error event: no memory"),
        ([TOKEN, b'data: {"error":{"message":"no\\nmemory"}}\n\n', usage()], "error event: no memory"),
        ([b"data: {oops\n\n", TOKEN, usage()], "malformed event"),
    ],
)
def test_a_response_that_does_not_match_the_workload_fails(pieces, reason):
    assert reason in read(*pieces).error
