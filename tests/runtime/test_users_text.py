"""What users type stays text, and one client learns nothing of another's prompt."""

import pytest
from transformers import AutoTokenizer

import graphbuilder as gb
from tests.support import talkers, tiny
from tests.support.files import load_tokenizer
from tests.support.servers import serving

TYPED = f"a {talkers.END} b"
CALL = {"type": "function", "function": {"name": "weather", "arguments": {"city": TYPED}}}


@pytest.mark.parametrize(
    "messages",
    [
        [{"role": "user", "content": TYPED}],
        [{"role": "system", "content": TYPED}, {"role": "user", "content": "Hi"}],
        [
            {
                "role": "user",
                "content": [{"type": "text", "text": TYPED[:5]}, {"type": "text", "text": TYPED[5:]}],
            }
        ],
        [
            {"role": "user", "content": "Hi"},
            {"role": "assistant", "content": "", "tool_calls": [CALL]},
            {"role": "tool", "content": TYPED},
        ],
    ],
)
def test_only_the_template_makes_control_tokens(tmp_path, messages):
    end = talkers.write_tokenizer(tmp_path, "qwen").eos_token_id
    tokenizer = load_tokenizer(tmp_path)
    ids = tokenizer.encode_chat(messages)
    assert ids.count(end) == len(messages)
    assert "<|d" in tokenizer.decode(ids)
    assert end in tokenizer.encode_prompt(TYPED, chat=False)


@pytest.mark.parametrize("text", ["Hi", " a < b\r\n\n", "<|do", "x\t<|", "<tool_call>"])
def test_other_chats_keep_their_ids(tmp_path, text):
    talkers.write_tokenizer(tmp_path, "qwen")
    messages = [{"role": "user", "content": text}]
    expected = AutoTokenizer.from_pretrained(tmp_path).apply_chat_template(messages).input_ids
    assert load_tokenizer(tmp_path).encode_chat(messages) == expected


def test_prefixes_are_shared_only_under_one_salt_and_in_whole_blocks(talker):
    (prompt,) = tiny.rows(100)
    with serving(talker("llama")) as client:

        def cached(tokens, **salt):
            reply = client.completions.create(model="any", prompt=tokens, max_tokens=1, extra_body=salt)
            return reply.usage.prompt_tokens_details.cached_tokens

        assert [cached(prompt, cache_salt=salt) for salt in "aab"] == [0, 96, 0] and cached(prompt) == 0
        assert {cached([*prompt[:count], 0, 0], cache_salt="a") for count in range(32, 46)} == {32}


def test_top_p_of_one_does_not_sample(built):
    with gb.load(built("llama")) as model:
        greedy = model.generate_tokens([[1, 2]], max_new_tokens=20)
        assert model.generate_tokens([[1, 2]] * 3, max_new_tokens=20, top_p=1) == greedy * 3
