// Colours a line. Each language is one pattern, whose named groups are classes in `code.css`.
"use strict";

const STRING = /(?<string>"(?:[^"\\]|\\.)*(?:"|…$))/; // its line may have been cut
const LONG_STRING = 160; // as a count of tasks can be, which would fill the pane
const NUMBER = /(?<number>(?<![\w.])\d[\w.]*(?:(?<=e)[-+]\d+)?)/;
const COMMENT = /(?<comment>\/\/.*)/;
const either = (...patterns) => new RegExp(patterns.map((x) => x.source).join("|"), "g");

const SYNTAX = {
  ir: either(
    COMMENT,
    STRING,
    /(?<value>%[\w$.#-]+)|(?<label>@[\w$.]+)/,
    /(?<type>(?:tensor|vector|!loop\.\w+)<(?:[^<>]|<\w+>)*>|\b(?:bf|f|u?i)\d+\b)/,
    /(?<op>\b[a-z_]+\.[a-z_0-9]+\b(?! =)|\b(?:return|do|else|iter_args)\b)/,
    NUMBER,
  ),
  python: either(
    /(?<comment>#.*)/,
    STRING,
    /(?<op>\b(?:def|class|return|if|else|elif|for|while|in|with|lambda|import|from)\b)/,
    NUMBER,
  ),
  assembly: either(
    /(?<comment>\/\/.*|#\s.*|^\s+\.\w.*)|(?<label>^[\w.$]+:)/,
    STRING,
    /(?<op>(?<=^\s+(?:@!?%\w+ )?)[a-z][\w.:]*)|(?<type>%[\w.]+)/,
    NUMBER,
  ),
  c: either(
    COMMENT,
    STRING,
    /(?<op>\b(?:for|while|do|loop|if|else|return|break|const|let|var|fn|struct|void)\b|^#\w+)/,
    /(?<type>\b(?:float|double|half|bool|u?int\w*|long|unsigned|[fiu]\d\d)\b)/,
    NUMBER,
  ),
};

/** Strings and elements. `emphasis` has a 1 for each letter to set apart. */
function coloured(text, language, emphasis = []) {
  const pieces = [];
  const add = (from, to, kind) => {
    for (let start = from, stop = from + 1; start < to; stop++) {
      if (stop < to && emphasis[stop] === emphasis[start]) continue;
      const [letters, tag] = [text.slice(start, stop), emphasis[start] ? "em" : kind && "span"];
      pieces.push(tag ? make(kind ? `${tag}.${kind}` : tag, letters) : letters);
      start = stop;
    }
  };
  let reached = 0;
  for (const found of language ? text.matchAll(SYNTAX[language]) : []) {
    const kind = Object.keys(found.groups).find((name) => found.groups[name] !== undefined);
    add(reached, found.index);
    const isLong = kind === "string" && found[0].length > LONG_STRING;
    add(found.index, (reached = found.index + found[0].length), isLong ? "string.long" : kind);
  }
  add(reached, text.length);
  return pieces;
}
