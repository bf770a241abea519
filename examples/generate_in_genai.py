"""Chats with a packed `--runtime genai` build in stock onnxruntime-genai, alone or under mpiexec.

python generate_in_genai.py PACKED_FOLDER "What is gravity?"
"""

import json
import os
import sys

import onnxruntime_genai as og

folder, question = sys.argv[1:]
rank = os.environ.get("PMI_RANK") or os.environ.get("OMPI_COMM_WORLD_RANK")
model = og.Model(folder if rank is None else f"{folder}/rank{rank}")
tokenizer = og.Tokenizer(model)
prompt = tokenizer.encode(tokenizer.apply_chat_template(json.dumps([{"role": "user", "content": question}])))
params = og.GeneratorParams(model)
params.set_search_options(max_length=len(prompt) + 32)
generator = og.Generator(model, params)
generator.append_tokens(prompt)
while not generator.is_done():
    generator.generate_next_token()
if rank in (None, "0"):
    print(tokenizer.decode(generator.get_sequence(0)[len(prompt) :]))
