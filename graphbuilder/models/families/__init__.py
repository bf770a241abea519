"""One short file for each `model_type`, with the PREFIX of its base model's weights, and `describe`."""

from graphbuilder.models.families import chatglm, glm, gpt2, gpt_bigcode, llama, mistral, phi3, qwen2, qwen3

FAMILIES = {
    family.__name__.rpartition(".")[2]: family
    for family in (chatglm, glm, gpt2, gpt_bigcode, llama, mistral, phi3, qwen2, qwen3)
}
