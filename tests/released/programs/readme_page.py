import graphbuilder as gb

gb.build("HuggingFaceTB/SmolLM2-135M-Instruct", "sharded", tp=2)
with gb.load("sharded") as model:
    print(model.generate("Hello", max_new_tokens=32))
    logits = model.start().feed([[1, 2, 3], [4]])  # ragged rows, each with its own KV cache
