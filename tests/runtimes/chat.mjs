// Answers chat prompts in a JavaScript runtime, and prints the answers as JSON: node chat.mjs RUNTIME FOLDER PROMPT...
import { readFileSync } from "node:fs";
import {
  AutoModelForCausalLM,
  AutoModelForImageTextToText,
  AutoProcessor,
  AutoTokenizer,
  RawImage,
  Tensor,
  pipeline,
} from "@huggingface/transformers";

const [runtime, folder, ...prompts] = process.argv.slice(2);
const conversations = prompts.map((content) => [{ role: "user", content }]);
const NEW_TOKENS = 12;

async function inTransformersJs() {
  const generate = await pipeline("text-generation", folder);
  const results = await generate(conversations, { max_new_tokens: NEW_TOKENS });
  return results.map(([result]) => result.generated_text.at(-1).content);
}

async function embedded() {
  const extract = await pipeline("feature-extraction", folder);
  return (await extract(prompts, { pooling: "mean", normalize: true })).tolist();
}

async function transcribed() {
  const transcribe = await pipeline("automatic-speech-recognition", folder);
  const samples = new Float32Array(new Uint8Array(readFileSync(prompts[0])).buffer);
  return (await transcribe(samples, { language: "en" })).text;
}

async function translated() {
  const generate = await pipeline("text2text-generation", folder);
  return (await generate(prompts, { max_new_tokens: NEW_TOKENS })).map((result) => result.generated_text);
}

// The prompts are an image's file, and a question about it.
async function described() {
  const [file, text] = prompts;
  const processor = await AutoProcessor.from_pretrained(folder);
  const model = await AutoModelForImageTextToText.from_pretrained(folder);
  const messages = [{ role: "user", content: [{ type: "image" }, { type: "text", text }] }];
  const prompt = processor.apply_chat_template(messages, { add_generation_prompt: true });
  const inputs = await processor(prompt, [await RawImage.read(file)]);
  const ids = await model.generate({ ...inputs, max_new_tokens: NEW_TOKENS });
  return processor.batch_decode(ids.slice(null, [inputs.input_ids.dims[1], null]), { skip_special_tokens: true })[0];
}

// The prompt is token ids in JSON.
async function continued() {
  const model = await AutoModelForCausalLM.from_pretrained(folder);
  const ids = JSON.parse(prompts[0]);
  const row = (values) => new Tensor("int64", BigInt64Array.from(values, BigInt), [1, values.length]);
  const inputs = { input_ids: row(ids), attention_mask: row(ids.map(() => 1)) };
  return (await model.generate({ ...inputs, max_new_tokens: NEW_TOKENS })).tolist()[0].map(Number);
}

// onnxruntime-web's WebAssembly backend, with the generation loop that its users write.
async function inOnnxruntimeWeb() {
  const ort = await import("onnxruntime-web");
  const manifest = JSON.parse(readFileSync(`${folder}/manifest.json`));
  const [{ graph, data }] = manifest.ranks;
  const session = await ort.InferenceSession.create(readFileSync(`${folder}/${graph}`), {
    externalData: [{ path: data.split("/").at(-1), data: readFileSync(`${folder}/${data}`) }],
  });
  const tokenizer = await AutoTokenizer.from_pretrained(folder);
  const row = (values) => new ort.Tensor("int64", BigInt64Array.from(values, BigInt), [1, values.length]);
  const pasts = session.inputMetadata.filter(({ name }) => name.startsWith("past_key_values"));

  let ids = tokenizer.encode(
    tokenizer.apply_chat_template(conversations[0], { add_generation_prompt: true, tokenize: false }),
  );
  const feeds = Object.fromEntries(
    pasts.map(({ name, shape }) => [name, new ort.Tensor("float32", [], [1, shape[1], 0, shape[3]])]),
  );
  const answer = [];
  for (let length = ids.length; answer.length < NEW_TOKENS; length++) {
    const outputs = await session.run({ ...feeds, input_ids: row(ids), attention_mask: row(Array(length).fill(1)) });
    const logits = outputs.logits.data.slice(-outputs.logits.dims[2]);
    ids = [logits.reduce((best, value, index) => (value > logits[best] ? index : best), 0)];
    if (manifest.stop_tokens.includes(ids[0])) break;
    answer.push(ids[0]);
    for (const { name } of pasts) feeds[name] = outputs[name.replace("past_key_values", "present")];
  }
  return [tokenizer.decode(answer)];
}

const ways = {
  "transformers.js": inTransformersJs,
  "onnxruntime-web": inOnnxruntimeWeb,
  embeddings: embedded,
  transcribed,
  translated,
  described,
  continued,
};
console.log(JSON.stringify(await ways[runtime]()));
