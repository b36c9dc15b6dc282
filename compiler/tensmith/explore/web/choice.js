// What is chosen, and so what is marked in every pane.
//
// A pick is `line:12`, `line:12:1` in the second file, `node:3`, `launch:2` or `origin:7,8`. It
// comes down to a set of origins (see `origins.py`), and a line is marked if it has one of those.
"use strict";

let choice = null;

class Choice {
  constructor(pick) {
    const [kind, list = "", file = "0"] = pick.split(":");
    const numbers = list.split(",").filter(Boolean).map(Number);
    Object.assign(this, { pick, kind, numbers });
    this.file = kind === "line" ? data.files[Number(file)] : null;
    this.row = this.file?.rows.find(([number]) => number === numbers[0]);
    this.isTakenIn = this.file?.isModel && this.row && isTakenIn(this.row[2]);
    const origins = this.find();
    this.origins = new Set(origins.map((origin) => origin.number));
    this.places = new Set(origins.map((origin) => origin.place).filter((x) => x !== null));
    this.around = new Set(origins.flatMap((origin) => origin.within));
    this.nodes = new Set(origins.map((origin) => origin.node).filter((x) => x !== null));
    this.groups = data.groups.map((group) => this.hasAny(group));
    this.launches = data.launches.filter((launch) => this.isIn(launch));
  }

  hasAny(origins) {
    return origins.some((origin) => this.origins.has(origin));
  }

  find() {
    const all = data.origins;
    const ofNodes = (nodes) => all.filter((origin) => nodes.includes(origin.node));
    switch (this.kind) {
      case "line": {
        const rows = this.isTakenIn ? rowsTaking(this.file, this.row) : [this.row];
        const places = new Set(rows.map((row) => row?.[2] ?? NaN));
        const isChosen = (origin) => [origin.place, ...origin.within].some((x) => places.has(x));
        // After inlining, an op that is no node has only its place. That is enough where all that
        // is known to come from there is chosen.
        const known = Map.groupBy(
          all.filter((x) => x.within.length),
          (x) => x.place,
        );
        return all.filter((origin) => isChosen(origin) || known.get(origin.place)?.every(isChosen));
      }
      case "node":
        return withRelatives(ofNodes(this.numbers), all);
      case "launch": {
        const launch = data.launches[this.numbers[0]] ?? { own: [], sources: [] };
        const own = launch.own.length ? ofNodes(launch.own) : launch.sources.map((x) => all[x]);
        return withRelatives(own, all);
      }
      case "origin":
        return withRelatives(this.numbers.map((number) => all[number]).filter(Boolean), all);
      default:
        return [];
    }
  }

  /** Nodes decide where there are any: a constant's place is that of every call's copy of it. */
  isIn(launch) {
    if (this.kind === "launch") return launch.number === this.numbers[0];
    if (this.nodes.size && launch.own.length) return launch.own.some((x) => this.nodes.has(x));
    return this.hasAny(launch.sources);
  }

  /** How many of a stage's lines it marks. */
  linesIn(stage) {
    return stage.groups.reduce((sum, [group, count]) => sum + count * this.groups[group], 0);
  }
}

/** Adds the same ops as they were under other numbers or none, and what a call or a loop holds. */
function withRelatives(chosen, all) {
  const byPlace = Map.groupBy(chosen, (origin) => origin.place);
  const holders = new Set(chosen.filter((x) => x.node === null).map((x) => x.place));
  const endsWith = (long, short) => short.every((x, at) => x === long.at(at - short.length));
  const isSame = (x, y) =>
    x.node === null || y.node === null
      ? endsWith(x.within, y.within) || endsWith(y.within, x.within)
      : x.firstNode === y.firstNode;
  return all.filter(
    (origin) =>
      byPlace.get(origin.place)?.some((other) => isSame(origin, other)) ||
      origin.within.some((place) => holders.has(place)),
  );
}

/** The launch that is open follows the choice. */
function choose(pick, from = null, changes = {}) {
  choice = new Choice(pick);
  const isOpen = choice.launches.some((launch) => String(launch.number) === state.launch);
  const launch = isOpen ? state.launch : (choice.launches[0]?.number ?? state.launch);
  return go({ pick, launch, ...changes }, from);
}

const chooseOrigins = (origins, from) => choose(origins.length ? `origin:${origins}` : "", from);
const chooseLaunch = (number, from, changes) => choose(`launch:${number}`, from, changes);

function openLaunch() {
  return (state.launch && data.launches[state.launch]) || choice.launches[0] || data.launches[0];
}
