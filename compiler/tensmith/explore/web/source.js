// The source: a text's lines, or a model's nodes.
"use strict";

const source = {
  view: new CodeView(byId("source"), (row) => choose(row.pick, source)),

  start() {
    const rows = data.files.flatMap((file, number) => this.rowsOf(file, number));
    const isModel = data.files.some((file) => file.isModel);
    fill(byId("source-note"), isModel && counted(rows.length, "node"));
    const none = { kind: "heading", text: "No op of this program has a location." };
    this.view.show(rows.length ? rows : [none]);
  },

  rowsOf(file, fileNumber) {
    const language = file.name.endsWith(".py") ? "python" : "ir";
    const isPlain = data.files.length === 1 && file.name === data.name;
    const rows = isPlain ? [] : [{ kind: "heading", text: file.name }];
    file.rows.forEach(([number, text, place], at) => {
      if (at && number > file.rows[at - 1][0] + 1) rows.push({ kind: "fold", text: "⋯" });
      const pick = `line:${number}${fileNumber ? `:${fileNumber}` : ""}`;
      const row = { number, text, place, language, pick, canChoose: place !== null };
      rows.push(file.isModel ? this.nodeRow(row) : row);
    });
    return rows;
  },

  /** Names differ at their ends, so a long one loses its start. */
  nodeRow(row) {
    const { op, name, inputs, outputs } = row.text;
    const text = [op, name, ...outputs, ...inputs].join("  "); // for the search
    const content = () => [
      make("span.op", op),
      make("span.tail", make("bdo", { dir: "ltr" }, name || outputs.join(", "))),
    ];
    const kind = isTakenIn(row.place) ? "node unused" : "node";
    return { ...row, text, content, kind, canChoose: true };
  },

  draw(from, isNewChoice) {
    if (!isNewChoice) return;
    const { view } = this;
    view.cursor = view.rows.findIndex((row) => row.pick === choice.pick);
    const model = data.files.find((file) => file.isModel);
    const taken = model ? rowsTakenBy(model, choice.places) : new Set();
    view.mark(({ number, place, pick }) => {
      if (choice.places.has(place) || pick === choice.pick) return "marked";
      return (choice.around.has(place) || taken.has(number)) && "around";
    });
    if (from !== source) view.reveal(view.cursor >= 0 ? [view.cursor] : view.marked());
  },
};
