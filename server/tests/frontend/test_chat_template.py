import pytest
from hypothesis import given
from hypothesis import strategies as st

from sample_tokenizers import SMOLLM, files, reference, seeded
from tgi_server.frontend.chat.template import ChatTemplate
from tgi_server.protocol.errors import TemplateError

pytestmark = pytest.mark.parity

CHAT = [
    {"role": "system", "content": " Be <brief> & kind, café. "},
    {"role": "user", "content": "Hi", "name": "Ann"},
    {"role": "assistant", "content": "Hello"},
]
PARTS = [{"role": "user", "content": [{"type": "text", "text": "Hi "}, {"type": "text", "text": "there"}]}]
JOINED = [{"role": "user", "content": "Hi there"}]
READS_PARTS = "{% for m in messages %}{% for part in m.content %}[{{ part.text }}]{% endfor %}{% endfor %}"


def render(source, messages):
    return ChatTemplate(source, files(SMOLLM).special_tokens).render(messages)


def reference_render(source, messages):
    return reference(SMOLLM).apply_chat_template(
        messages, chat_template=source, tokenize=False, add_generation_prompt=True
    )


@seeded
@given(
    messages=st.lists(
        st.fixed_dictionaries(
            {"role": st.sampled_from(["system", "user", "assistant"]), "content": st.text()}
        ),
        min_size=1,
        max_size=4,
    )
)
def test_a_real_template_renders_as_in_transformers(messages):
    source = files(SMOLLM).chat_template
    assert render(source, messages) == reference_render(source, messages)


@pytest.mark.parametrize(
    "source",
    [
        "{{ bos_token }}{% for m in messages %}{{ m['content'].strip() + eos_token }}{% endfor %}",
        "{% for m in messages %}\n  {% if m.name is defined %}\n{{ m.name }}\n  {% endif %}\n{% endfor %}\n",
        "{{ messages | tojson }} {{ messages[1] | tojson(indent=2, sort_keys=True) }}",
        "{{ messages[0] | tojson(ensure_ascii=True, separators=(',', ':')) }}",
        "{% for m in messages %}{% if loop.first %}{% continue %}{% endif %}"
        "{{ m.role }}{% break %}{% endfor %}",
        "{% for m in messages %}{%- generation %} {{ m.content }} {% endgeneration -%} {% endfor %}",
        "{{ strftime_now('%Y') }} {{ tools is none }} {{ documents is none }} {{ add_generation_prompt }}",
        "{% set n = namespace(count=0) %}"
        "{% for m in messages %}{% set n.count = n.count + 1 %}{% endfor %}{{ n.count }}",
    ],
)
def test_template_features_render_as_in_transformers(source):
    assert render(source, CHAT) == reference_render(source, CHAT)


@pytest.mark.parametrize("body", ["m.content", "m.content | trim", "'>' + m.content", "m.content | tojson"])
def test_parts_are_joined_for_a_template_that_reads_strings(body):
    source = "{% for m in messages %}{{ " + body + " }}{% endfor %}"
    assert render(source, PARTS) == reference_render(source, JOINED)


def test_a_template_that_reads_parts_gets_parts():
    assert render(READS_PARTS, PARTS) == reference_render(READS_PARTS, PARTS) == "[Hi ][there]"
    assert render(READS_PARTS, JOINED) == "[Hi there]"


def test_a_null_field_is_left_out():
    assert render("{{ 'name' in messages[0] }}", [{"role": "user", "content": "Hi", "name": None}]) == "False"


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (None, "no chat template"),
        ("{% if %}", "does not compile"),
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
        ("{{ 1 // 0 }}", "zero"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
    ],
)
def test_a_failing_template_gives_a_template_error(source, message):
    template = ChatTemplate(source, {})
    with pytest.raises(TemplateError, match=message):
        template.render(CHAT)
