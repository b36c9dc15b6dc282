// Every launch in a table, which sorts by any column.
"use strict";

function meter(kind, share, length = share) {
  const bar = make("div", { style: { width: `${100 * Math.min(length, 1)}%` } });
  return make(`div.meter.${kind}`, make("span", percent(share)), make("div", bar));
}

/** A column sorts by its `key` in a launch. One without a `cell` shows that. */
function launchColumns() {
  const some = (holds) => data.launches.some(holds);
  const amount = (title, key, unit) => {
    const isKnown = (x) => typeof x[key] === "number";
    const cell = (x) => isKnown(x) && scaled(x[key], unit);
    return !data.call && some(isKnown) && { title, key, width: 110, isNumber: true, cell };
  };
  return [
    { title: "#", key: "number", width: 50, isNumber: true },
    { title: "Kernel", key: "name", width: 122 },
    { title: "Operations", key: "computes" },
    { title: "Result", key: "result", cell: (x) => make("span.type", shortType(x.result)) },
    some((x) => x.lint) && { title: "Lint", key: "lint", width: 110 },
    some((x) => x.runs > 1) && { title: "Runs", key: "runs", width: 60, isNumber: true },
    data.call && {
      ...{ title: "Time", key: "total", width: 78, isNumber: true },
      cell: (x) => (x.runs ? duration(x.total) : make("span.quiet", "not run")),
    },
    data.call && {
      ...{ title: "Of all launches", key: "total", width: 116, isMeter: true },
      cell: (x) => x.total > 0 && meter("time", x.total / data.seconds, x.total / data.longest),
    },
    some((x) => x.ofRoofline) && {
      ...{ title: "Of the roofline", key: "ofRoofline", width: 116, isMeter: true },
      cell: (x) => x.ofRoofline && meter("roofline", x.ofRoofline),
    },
    amount("Arithmetic", "operations", "FLOP"),
    amount("Memory", "bytes", "B"),
  ].filter(Boolean);
}

const launchTable = {
  rows: null, // [launch, element], in the order shown

  step(step) {
    const at = this.rows.findIndex(([launch]) => launch === openLaunch());
    if (this.rows[at + step]) chooseLaunch(this.rows[at + step][0].number);
  },

  draw() {
    if (!this.rows) this.build();
    const [marked, open] = [new Set(choice.launches), openLaunch()];
    for (const [launch, row] of this.rows) {
      row.classList.toggle("marked", marked.has(launch));
      row.classList.toggle("current", launch === open);
    }
    this.body.querySelector(".current")?.scrollIntoView({ block: "nearest" });
  },

  build() {
    const columns = launchColumns();
    const cell = (launch, { key, isNumber, cell }) => {
      const title = typeof launch[key] === "string" ? launch[key] : null;
      return make(isNumber ? "td.right" : "td", { title }, cell ? cell(launch) : launch[key]);
    };
    this.rows = data.launches.map((launch) => {
      const onclick = () => chooseLaunch(launch.number);
      return [
        launch,
        make(
          "tr",
          { onclick },
          columns.map((column) => cell(launch, column)),
        ),
      ];
    });
    this.headings = columns.map((column, at) =>
      make(
        column.isNumber ? "th.right" : "th",
        { style: { width: column.width ? `${column.width}px` : "" } },
        make("button", { onclick: () => this.sort(column, this.headings[at]) }, column.title),
      ),
    );
    this.body = make(
      "tbody",
      this.rows.map(([, row]) => row),
    );
    fill(byId("launch-table"), make("table", make("thead", make("tr", this.headings)), this.body));
  },

  /** Figures sort from the largest at first. */
  sort({ key, isNumber, isMeter }, heading) {
    const was = heading.ariaSort;
    const descends = was ? was === "ascending" : (isNumber || isMeter) && key !== "number";
    for (const each of this.headings) each.ariaSort = null;
    heading.ariaSort = descends ? "descending" : "ascending";
    const collator = new Intl.Collator("en", { numeric: true });
    const order = (x, y) =>
      typeof x === "string" || typeof y === "string" ? collator.compare(x, y) : x - y;
    this.rows.sort(([x], [y]) => order(x[key] ?? -1, y[key] ?? -1) * (descends ? -1 : 1));
    fill(
      this.body,
      this.rows.map(([, row]) => row),
    );
    byId("launch-table").scrollTop = 0;
  },
};
