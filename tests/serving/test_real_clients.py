"""Real clients, with their default settings, against real models."""

import json
from functools import partial

import pytest
from pydantic import BaseModel

import graphbuilder as gb
from tests.support.servers import serving
from tests.support.talkers import WEATHER

pytestmark = pytest.mark.download
GRANITE, SMOLLM = "ibm-granite/granite-3.1-1b-a400m-instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
ASKING = [{"role": "user", "content": "What is the weather in Oslo right now?"}]
REPORT = '{"temperature_celsius": 17, "sky": "cloudy"}'
QUESTIONS = [
    ("The capital of France is", ["Paris", "Rome", "a kind of cheese"], 0),
    ("Two plus two equals", ["seven", "four", "twenty-two"], 1),
    ("Water freezes at zero degrees", ["Fahrenheit", "Kelvin", "Celsius"], 2),
    ("The largest planet is", ["Mars", "Jupiter", "Earth"], 1),
    ("The atomic number of tungsten is", ["74", "12", "47"], 0),
    ("Kraków lies on the", ["Danube", "Rhine", "Vistula"], 2),
]


class Capital(BaseModel):
    """A country's capital."""

    country: str
    city: str


@pytest.mark.full
def test_granite_4_gives_transformers_text_and_completes_a_tool_call(tmp_path):
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    name, asked = "ibm-granite/granite-4.0-350m", [{"role": "user", "content": "Why is the sky blue?"}]
    tokenizer = AutoTokenizer.from_pretrained(name)
    inputs = tokenizer.apply_chat_template(asked, add_generation_prompt=True, return_tensors="pt")
    ids = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).generate(
        **inputs, max_new_tokens=24
    )
    with serving(gb.build(name, tmp_path / "granite"), "--threads", 2) as client:
        create = partial(client.chat.completions.create, model="granite", temperature=0)
        text = create(messages=asked, max_tokens=24).choices[0].message.content
        assert text == tokenizer.decode(ids[0, inputs.input_ids.shape[1] :], skip_special_tokens=True)
        message = create(messages=ASKING, tools=[WEATHER]).choices[0].message
        (call,) = message.tool_calls
        assert (call.function.name, json.loads(call.function.arguments)) == ("weather", {"city": "Oslo"})
        history = [*ASKING, message, {"role": "tool", "tool_call_id": call.id, "content": REPORT}]
        assert "17" in create(messages=history, tools=[WEATHER]).choices[0].message.content


@pytest.mark.full
def test_openai_and_langchain(tmp_path):
    from langchain_core.tools import tool
    from langchain_openai import ChatOpenAI

    @tool
    def weather(city: str) -> str:
        """Gives the current weather in a city."""
        return REPORT

    question = "What is the capital of France?"
    asked = [{"role": "user", "content": question}]
    with serving(gb.build(GRANITE, tmp_path / "granite", quantize="int8"), "--threads", 2) as client:
        chat = client.chat.completions
        assert "Paris" in chat.create(model="granite", messages=asked).choices[0].message.content
        assert (
            chat.parse(model="granite", messages=asked, response_format=Capital)
            .choices[0]
            .message.parsed.city
            == "Paris"
        )
        assert "Paris" in client.responses.create(model="granite", input=question).output_text
        assert (
            client.responses.parse(model="granite", input=question, text_format=Capital).output_parsed.city
            == "Paris"
        )

        message = chat.create(model="granite", messages=ASKING, tools=[WEATHER]).choices[0].message
        (call,) = message.tool_calls
        assert (call.function.name, json.loads(call.function.arguments)) == ("weather", {"city": "Oslo"})
        history = [*ASKING, message, {"role": "tool", "tool_call_id": call.id, "content": REPORT}]
        assert (
            "17" in chat.create(model="granite", messages=history, tools=[WEATHER]).choices[0].message.content
        )

        strict = WEATHER | {"function": WEATHER["function"] | {"strict": True}}
        (call,) = chat.parse(model="granite", messages=ASKING, tools=[strict]).choices[0].message.tool_calls
        assert call.function.parsed_arguments == {"city": "Oslo"}

        model = ChatOpenAI(model="granite", base_url=str(client.base_url), api_key=client.api_key)
        assert model.with_structured_output(Capital).invoke(question).city == "Paris"
        answer = (agent := model.bind_tools([weather])).invoke(ASKING)
        assert [(call["name"], call["args"]) for call in answer.tool_calls] == [("weather", {"city": "Oslo"})]
        pieces = agent.stream([*ASKING, answer, weather.invoke(answer.tool_calls[0])])
        assert "17" in "".join(piece.content for piece in pieces)


def test_langchains_embeddings_with_the_setting_that_the_error_names(tmp_path):
    from langchain_openai import OpenAIEmbeddings

    with serving(folder := gb.build(MINILM, tmp_path / "minilm")) as client, gb.load(folder) as model:
        theirs = OpenAIEmbeddings(
            base_url=str(client.base_url), api_key=client.api_key, check_embedding_ctx_length=False
        )
        assert theirs.embed_query("Hello there") == pytest.approx(model.embed(["Hello there"])[0], abs=1e-5)


@pytest.mark.full
def test_lm_evaluation_harness_scores_as_with_transformers(tmp_path, monkeypatch):
    import lm_eval

    rows = [
        {"question": question, "choices": choices, "label": label} for question, choices, label in QUESTIONS
    ]
    (tmp_path / "questions.json").write_text(json.dumps(rows))

    def evaluate(model, arguments):
        task = {
            "task": "questions",
            "dataset_path": "json",
            "dataset_kwargs": {
                "data_files": {"test": str(tmp_path / "questions.json")},
                "cache_dir": str(tmp_path),
            },
            "test_split": "test",
            "output_type": "multiple_choice",
            "doc_to_text": "question",
            "doc_to_choice": "choices",
            "doc_to_target": "label",
            "metric_list": [{"metric": "acc"}],
        }
        found = lm_eval.simple_evaluate(model, arguments, tasks=[task], device="cpu", bootstrap_iters=0)
        answers = [answer for sample in found["samples"]["questions"] for answer in sample["filtered_resps"]]
        return found["results"]["questions"]["acc,none"], *zip(*answers, strict=True)

    score, likelihoods, greedy = evaluate("hf", {"pretrained": SMOLLM, "dtype": "float32"})
    with serving(gb.build(SMOLLM, tmp_path / "smollm")) as client:
        monkeypatch.setenv("OPENAI_API_KEY", client.api_key)
        ours = evaluate("local-completions", {"model": SMOLLM, "base_url": f"{client.base_url}completions"})
    assert ours == (score, pytest.approx(likelihoods, abs=1e-3), greedy)
