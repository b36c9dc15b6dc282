import { load } from "./model/tensmith.js";
import { tokenize } from "./tokenizer.js";

const POSITIONS = 512;
const SENTENCES = [
  "A man is playing a guitar.",
  "Interest rates rose again.",
  "The cat sleeps in the sun.",
  "Bake it for forty minutes.",
];

const [query, tokenList, canvas, ranking, status] = ["query", "tokens", "embedding", "ranking", "status"]
  .map((id) => document.getElementById(id));

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function report(state, text) {
  document.body.dataset.state = state;
  status.textContent = text;
}

/** One unit vector for each list of tokens. They run as one batch, padded to the longest. */
async function embed(program, vocabulary, rows) {
  const shape = [rows.length, Math.max(...rows.map((row) => row.length))];
  if (shape[1] > POSITIONS) throw new Error(`That is ${shape[1]} tokens, of at most ${POSITIONS}.`);
  const tensor = (of) => {
    const padded = rows.flatMap((row) => Array.from({ length: shape[1] }, (_, at) => row[at]));
    return { data: BigInt64Array.from(padded, (token) => BigInt(token ? of(token) : 0)), shape };
  };
  const { sentence_embedding: result } = await program.run({
    input_ids: tensor((token) => vocabulary.get(token)),
    attention_mask: tensor(() => 1),
    token_type_ids: tensor(() => 0),
  });
  const width = result.shape[1];
  return rows.map((_, at) => result.data.subarray(at * width, (at + 1) * width));
}

function drawEmbedding(vector) {
  const context = canvas.getContext("2d"), { width, height } = canvas, step = width / vector.length;
  const style = getComputedStyle(canvas), scale = height / 2 / Math.max(...vector.map(Math.abs));
  context.clearRect(0, 0, width, height);
  vector.forEach((x, at) => {
    context.fillStyle = style.getPropertyValue(x < 0 ? "--negative" : "--accent");
    context.fillRect(at * step, height / 2, step - 1, -x * scale);
  });
}

function drawRanking(vector, known) {
  const cosines = known.map((other) => other.reduce((sum, x, at) => sum + x * vector[at], 0));
  const order = [...cosines.keys()].sort((a, b) => cosines[b] - cosines[a]);
  ranking.replaceChildren(...order.map((at) => element(
    "li", { style: `--share: ${Math.max(cosines[at], 0)}` },
    element("span", {}, SENTENCES[at]),
    element("data", { value: cosines[at] }, cosines[at].toFixed(3)),
  )));
}

async function start() {
  const [program, numbers] = await Promise.all([load(), fetch("vocabulary.json").then((x) => x.json())]);
  const vocabulary = new Map(Object.entries(numbers));
  let known; // the embeddings of SENTENCES, which join the first call

  async function show(text) {
    const tokens = tokenize(text, vocabulary), began = performance.now();
    tokenList.replaceChildren(...tokens.map((token) => element("li", {}, token)));
    const others = known ? [] : SENTENCES.map((x) => tokenize(x, vocabulary));
    const [vector, ...rest] = await embed(program, vocabulary, [tokens, ...others]);
    known ??= rest;
    drawEmbedding(vector);
    drawRanking(vector, known);
    document.dispatchEvent(new CustomEvent("embedded", { detail: { text, tokens, vector } }));
    return `Embedded in ${Math.round(performance.now() - began)} ms`;
  }

  // Whatever is typed during a call is embedded after it.
  let isBusy = false;
  async function update() {
    if (isBusy) return;
    isBusy = true;
    for (let text; text !== query.value; ) {
      document.body.dataset.state = "busy";
      await show((text = query.value)).then((x) => report("ready", x), (x) => report("failed", x.message));
    }
    isBusy = false;
  }
  query.addEventListener("input", update);
  await update();
}

start().catch((error) => report("failed", error.message));
