"""Tiny checkpoints with a byte-level tokenizer, in each family's format of tool calls."""

import tokenizers
import torch
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast

from tests.support.tokenizer_files import CORPUS

END = "<|done|>"
TURNS = (
    "{% if tools %}{{ tools | map(attribute='function.name') | join(' ') }}: {% endif %}"
    "{% for m in messages %}{{ m.role }}>{{ m.content }}"
    "{% for c in m.tool_calls %}[{{ c.function.name }} {{ c.function.arguments | tojson }}]{% endfor %}"
    "<|done|>{% endfor %}assistant>"
)
# What a template says of the format, its special tokens, and its added ones that are not special.
FORMATS = {
    "qwen": ("<tool_call> arguments </think>", [], ["<tool_call>", "</tool_call>", "<think>", "</think>"]),
    "qwen3.5": ("<tool_call> <function= arguments", [], ["<tool_call>", "</tool_call>"]),
    "lfm2": ("List of tools: ", ["<|tool_call_start|>", "<|tool_call_end|>"], []),
    "gemma4": (
        '<|tool_call> <|"|>',
        ["<|tool_call>", "<tool_call|>", '<|"|>', "<|channel>", "<channel|>"],
        [],
    ),
    "untokenized tags": ("<tool_call> arguments", [], []),
    "granite": ("<|tool_call|>", ["<|tool_call|>"], []),
    "mistral": ("[TOOL_CALLS]", ["[TOOL_CALLS]"], []),
    "mistral 2506": (
        "[TOOL_CALLS] [ARGS]",
        ["[TOOL_CALLS]", "[ARGS]", "[CALL_ID]", "[THINK]", "[/THINK]"],
        [],
    ),
    "llama": ('<|start_header_id|> "parameters"', ["<|python_tag|>"], []),
    "harmony": ("", ["<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>", "<|call|>"], []),
    "none": ("", [], []),
}
WEATHER = {
    "type": "function",
    "function": {
        "name": "weather",
        "description": "Gives the current weather in a city.",
        "parameters": {
            "type": "object",
            "properties": {"city": {"type": "string", "maxLength": 12}},
            "required": ["city"],
            "additionalProperties": False,
        },
    },
}


def write_tokenizer(folder, name, ending=""):
    signs, special, plain = FORMATS[name]
    bpe = tokenizers.ByteLevelBPETokenizer()
    bpe.train_from_iterator([*CORPUS, '{"name": "a", "b": [1, 2]}'] * 2, vocab_size=340, show_progress=False)
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer.from_str(bpe.to_str()), eos_token=END
    )
    tokenizer.add_tokens([tokenizers.AddedToken(text, special=text in special) for text in special + plain])
    tokenizer.chat_template = f"{{# {signs} #}}{TURNS}{ending}"
    tokenizer.save_pretrained(folder)
    return tokenizer


def write_talker(folder, name, answers=()):
    """A model that knows the `answers` by heart, each after its messages and tools. Others are random."""
    tokenizer = write_tokenizer(folder, name)
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = LlamaConfig(vocab_size=len(tokenizer) + 3, eos_token_id=tokenizer.eos_token_id, **sizes)
    model, examples = AutoModelForCausalLM.from_config(config), []
    for messages, tools, text in answers:
        prompt = tokenizer.apply_chat_template(messages, tools=tools)["input_ids"]
        answer = tokenizer(text + END)["input_ids"]
        examples.append((torch.tensor([prompt + answer]), torch.tensor([[-100] * len(prompt) + answer])))
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    while examples and max(losses := [model(ids, labels=labels).loss for ids, labels in examples]) > 0.004:
        optimizer.zero_grad()
        sum(losses).backward()
        optimizer.step()
    model.save_pretrained(folder)
    return folder
