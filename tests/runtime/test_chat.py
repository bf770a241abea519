"""Chat templates render as they do in transformers, inside a sandbox."""

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from graphbuilder.text import chat
from graphbuilder.util.errors import InputError

MESSAGES = [{"role": "user", "content": "Is <é> & {{ 1 + 1 }} safe?"}]
SPECIAL_TOKENS = {"bos_token": "<s>", "eos_token": "</s>"}
TEMPLATES = {
    "turns": "{{ bos_token }}{% for m in messages %}<{{ m.role }}>{{ m['content'] | trim }}{{ eos_token }}"
    "{% endfor %}{% if add_generation_prompt %}<assistant>{% endif %}",
    "whitespace": "{% for m in messages %}\n    {% if m.role == 'user' %}\n  {{ m.content }}\n"
    "    {% endif %}\n"
    "{% endfor %}\nend\n",
    "loop controls": "{% for i in range(5) %}{% if i == 1 %}{% continue %}{% elif i == 3 %}{% break %}"
    "{% endif %}{{ i }}{% endfor %}",
    "namespace": "{% set n = namespace(last='') %}{% for m in messages[::-1] %}"
    "{% set n.last = m.content.split()[-1] %}{% endfor %}{{ n.last }}",
    "tojson": "{{ messages | tojson }}{{ messages | tojson(indent=2, sort_keys=true) }}",
    "generation": "a{% generation %}{{ messages[0].content }}{% endgeneration %}b",
    "date": "{% if strftime_now is defined %}{{ strftime_now('%Y') }}{% endif %}",
    "absent": "{{ tools is none }}{{ documents is none }}{{ enable_thinking is defined }}{{ pad_token }}",
}


def render_chat(template, messages, named_tokens):
    return chat.render_chat(template, messages, {}, named_tokens, lambda value: value, None)


@pytest.mark.parametrize("template", TEMPLATES.values(), ids=TEMPLATES)
def test_a_template_renders_as_in_transformers(template):
    template = "{{ messages[0].content }}" + template
    (expected,), _ = render_jinja_template(
        [MESSAGES],
        chat_template=template,
        add_generation_prompt=True,
        **SPECIAL_TOKENS,
    )
    assert render_chat(template, MESSAGES, SPECIAL_TOKENS) == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    ("template", "reason"),
    [
        ("{{ raise_exception('a system turn is required') }}", "a system turn is required"),
        ("{% if %}", "Expected an expression"),
        ("{{ 1 / 0 }}", "division by zero"),
        ("{{ messages[3].content }}", "no element 3"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
        ("{{ messages[0].content }}{{ '\\ud800' }}", "surrogates"),
        ("{{ missing }}", "wrote nothing"),
        ("user: {{ messages[0].text }}", "nothing of the user's words"),
        ("{{ bos_token.__class__.__name__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", "within 5 s"),
        ("{{ messages[0].content }}{{ 'a' * 10 ** 8 }}", "more than 67,108,864 characters"),
        ("{{ 'a' | center(10 ** 10) | length }}", "MemoryError"),
        ("{% include 'other.jinja' %}", "no loader"),
    ],
)
def test_a_failing_template_is_our_error(template, reason):
    with pytest.raises(InputError, match=f"the chat template failed: .*{reason}"):
        render_chat(template, MESSAGES, SPECIAL_TOKENS)


READS_PARTS = (
    "{% for m in messages %}<{{ m.role }}>"
    "{% for p in m.content if p.type == 'text' %}{{ p.text }}{% endfor %}{% endfor %}"
)
READS_EITHER = (
    "{% for m in messages %}<{{ m.role }}>{% if m.content is string %}{{ m.content }}"
    "{% else %}{{ m.content | map(attribute='text') | join }}{% endif %}{% endfor %}"
)


@pytest.mark.parametrize("as_parts", [False, True])
@pytest.mark.parametrize(
    "template",
    [
        READS_PARTS,
        READS_EITHER,
        "{% for m in messages %}<{{ m.role }}>{{ m.content[0]['text'] | trim }}{% endfor %}",
        "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}",
        "{% for m in messages %}{{ '<' + m.role + '>' + m.content }}{% endfor %}",
    ],
)
def test_the_words_reach_a_template_in_the_form_that_it_reads(template, as_parts):
    turns = [("system", "Be brief"), ("user", "Why?")]
    messages = [
        {"role": role, "content": [{"type": "text", "text": text}] if as_parts else text}
        for role, text in turns
    ]
    assert render_chat(template, messages, {}) == "<system>Be brief<user>Why?"


def test_a_picture_is_refused():
    with pytest.raises(InputError, match="image_url"):
        render_chat(READS_PARTS, [{"role": "user", "content": [{"type": "image_url"}]}], {})


def test_a_field_that_is_none_is_not_there():
    template = "{% for m in messages %}{{ 'a call' if 'tool_calls' in m else m.content }}{% endfor %}"
    assert render_chat(template, [{"role": "assistant", "content": "Yes", "tool_calls": None}], {}) == "Yes"
