// A stage's IR as rows for a `CodeView`: whole, or against the stage before it.
"use strict";

/** Numbered rows of IR. */
function irRows(lines) {
  return lines.map(({ text, group }, at) => {
    const isHead = text.startsWith("func.func");
    return { text, group, isHead, number: at + 1, language: "ir", canChoose: group !== 0 };
  });
}

async function wholeRows(stage) {
  return irRows((await Promise.all(stage.chunks.map(linesOf))).flat());
}

/** Both sides in one column, by the runs that `changes.py` has found. */
async function changedRows(stage) {
  const [before, after] = await Promise.all([wholeRows(stage.before), wholeRows(stage)]);
  const rows = [];
  let [left, right] = [0, 0];
  for (const [mark, count] of stage.changes) {
    for (let step = 0; step < count; step++) {
      const [old, now] = [mark !== "+" && before[left++], mark !== "-" && after[right++]];
      if (mark === "=") {
        rows.push({ ...now, sign: "" });
        continue;
      }
      const against = (row, other) =>
        other && { content: () => coloured(row.text, "ir", lettersNotIn(other.text, row.text)) };
      if (old)
        rows.push({ ...old, ...against(old, now), kind: "removed", sign: "−", number: null });
      if (now) rows.push({ ...now, ...against(now, old), kind: "added", sign: "+" });
    }
  }
  return rows;
}

/** A 1 for each letter of `text` outside the longest sequence of words that `other` has too.
 * Nothing if that is most of them. Values' numbers are no difference. */
function lettersNotIn(other, text) {
  const split = (line) => line.match(/%\d+\b|[\w%$.]+|./gs);
  const [words, key] = [split(text), (word) => word.replace(/^%\d+$/, "%")];
  const [own, theirs] = [words.map(key), split(other).map(key)];
  const common = Array.from({ length: own.length + 1 }, () => new Uint16Array(theirs.length + 1));
  for (let i = own.length - 1; i >= 0; i--) {
    for (let j = theirs.length - 1; j >= 0; j--) {
      const skipping = Math.max(common[i + 1][j], common[i][j + 1]);
      common[i][j] = own[i] === theirs[j] ? common[i + 1][j + 1] + 1 : skipping;
    }
  }
  const letters = [];
  for (let i = 0, j = 0; i < own.length; i++) {
    while (j < theirs.length && own[i] !== theirs[j] && common[i][j + 1] > common[i + 1][j]) j++;
    const isCommon = own[i] === theirs[j];
    letters.push(...Array(words[i].length).fill(isCommon ? 0 : 1));
    if (isCommon) j++;
  }
  return common[0][0] < 0.55 * Math.max(own.length, theirs.length) ? [] : letters;
}
