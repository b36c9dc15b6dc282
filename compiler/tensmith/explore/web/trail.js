// Under the source: what the choice became, with a link to each pass, node and launch.
"use strict";

const MOST_CHIPS = 24;

function chips(items, chipFor) {
  const rest = items.length - MOST_CHIPS;
  const more = rest > 0 && make("span.quiet", `and ${rest} more`);
  return items.length > 0 && make("div.chips", items.slice(0, MOST_CHIPS).map(chipFor), more);
}

function nodeChip({ id, op, capsule }) {
  const settings = { title: capsule, onclick: () => choose(`node:${id}`) };
  return make("button.chip", settings, make("span.quiet", id), " ", op);
}

/** What the rewrites did to these nodes and those that they were made of, or why they did not. */
function remarksOn(later) {
  const earlier = data.origins.filter((x) => later.has(x.node)).map((x) => x.firstNode);
  const nodes = new Set([...later, ...earlier]);
  const remarks = data.plan.rewrites.filter((remark) => remark.nodes.some((x) => nodes.has(x)));
  const texts = remarks.map((x) => `${x.name} ${x.applied ? "applied" : "declined"}: ${x.reason}`);
  return [...new Set(texts)].map((text) => make("p", text));
}

const trail = {
  draw() {
    fill(byId("trail"), choice.origins.size || choice.row ? this.ofChoice() : this.hint());
  },

  hint() {
    return [
      make("h2", "Choose a line"),
      make(
        "p.quiet",
        "It is marked in the IR after each pass, in the graph and in the loops of " +
          "its launches. A line of IR, a node or a launch leads back to the source.",
      ),
      make("p.quiet", make("kbd", "?"), " lists the keys."),
    ];
  },

  title() {
    if (choice.row)
      return choice.file.isModel ? `Model node ${choice.row[0]}` : `Line ${choice.row[0]}`;
    if (choice.kind === "launch") return `Launch ${choice.numbers[0]}`;
    const rows = source.view.rows.filter((row) => choice.places.has(row.place));
    const noun = data.files[0]?.isModel ? "model node" : "line";
    if (rows.length === 1) return `From ${noun} ${rows[0].number}`;
    return rows.length ? `From ${counted(rows.length, noun)}` : "From no known line";
  },

  ofChoice() {
    const once = data.plan.once.some((node) => choice.nodes.has(node));
    const rows = [
      ["Passes", this.stages()],
      ["Nodes", chips(nodesOf(choice.nodes), nodeChip)],
      ["Launches", chips(choice.launches, this.launchChip)],
      ["Once", once && "its work on constants, at build time"],
      ["Rewrites", remarksOn(choice.nodes)],
    ];
    const node = choice.file?.isModel && choice.row?.[1];
    const code = (...texts) => texts.filter(Boolean).map((text) => make("p", make("code", text)));
    const stated = node && [
      ["Name", code(node.name)],
      ["Inputs", code(...node.inputs)],
      ["Outputs", code(...node.outputs)],
      ["Attributes", code(node.attributes)],
    ];
    const note = choice.origins.size
      ? choice.isTakenIn && "The import has evaluated it, or made it part of the marked nodes."
      : "No op comes from it.";
    return [
      make("h2", this.title(), node && `: ${node.op}`),
      note && make("p.quiet", note),
      pairs([...(choice.origins.size ? rows : []), ...(stated || [])]),
    ];
  },

  /** A square for each pass that changes the IR, and the pass after which nothing is left. */
  stages() {
    const stages = data.stages.filter((stage) => !stage.isIdle);
    const counts = stages.map((stage) => choice.linesIn(stage));
    const square = (stage, at) => {
      const title = `${stage.name}: ${counted(counts[at], "line")}`;
      const onclick = () => go({ view: "passes", pass: stage.key });
      const button = make("button", { title, "aria-label": title, onclick });
      button.classList.toggle("marked", counts[at] > 0);
      button.classList.toggle("current", state.view === "passes" && stage === passes.stage());
      return button;
    };
    const end = counts.some(Boolean) && stages[counts.findLastIndex(Boolean) + 1];
    const note = end && make("p", "Nothing is left of it after ", make("code", end.name), ".");
    return stages.length > 0 && [make("div.strip", stages.map(square)), note];
  },

  launchChip({ number, name, total, runs }) {
    const onclick = () => go({ view: "launches", launch: number });
    const time = runs > 0 && make("span.quiet", " ", duration(total));
    return make("button.chip", { onclick }, make("span.quiet", number), " ", name, time);
  },
};
