// BERT's uncased tokenizer. Text that looks like a special token, such as [SEP], is just text.

const LONGEST_WORD = 100;
const DROPPED = /[\0\ufffd]|(?![\t\n\r])[\p{Cc}\p{Cf}\p{Co}]/gu;
const IDEOGRAPHS = "\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\u{20000}-\u{2a6df}\u{2a700}-\u{2ceaf}\u{2f800}-\u{2fa1f}";
// Each of these is a word by itself.
const SINGLE = `\\p{P}!-/:-@\\[-\`{-~${IDEOGRAPHS}`;
const WORD = new RegExp(`[${SINGLE}]|[^\\s${SINGLE}]+`, "gu");

/** The longest known piece first. A word with an unknown part is unknown as a whole. */
function piecesOf(word, vocabulary) {
  const letters = [...word], pieces = [];
  if (letters.length > LONGEST_WORD) return ["[UNK]"];
  for (let start = 0, end; start < letters.length; start = end) {
    const piece = () => (start ? "##" : "") + letters.slice(start, end).join("");
    end = letters.length;
    while (end > start && !vocabulary.has(piece())) end--;
    if (end === start) return ["[UNK]"];
    pieces.push(piece());
  }
  return pieces;
}

/** The tokens of a text, each a key of the Map `vocabulary`. */
export function tokenize(text, vocabulary) {
  const bare = text.replace(DROPPED, "").normalize("NFD").replace(/\p{Mn}/gu, "");
  const words = [...bare].map((letter) => letter.toLowerCase()).join("").match(WORD) ?? [];
  return ["[CLS]", ...words.flatMap((word) => piecesOf(word, vocabulary)), "[SEP]"];
}
