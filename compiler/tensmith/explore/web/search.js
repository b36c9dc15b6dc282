// Finds text in the source, the launches, the passes and the code that is in view.
"use strict";

const MOST_RESULTS = 8; // of each kind, until more are asked for

const search = {
  options: [],
  selected: 0,

  start() {
    const input = byId("query");
    input.oninput = input.onfocus = () => this.list(input.value.trim().toLowerCase());
    input.onblur = () => this.list("");
    input.onkeydown = (event) => {
      const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
      if (step) this.select(this.selected + step);
      else if (event.key === "Enter") this.options[this.selected]?.onmousedown(event);
      else if (event.key === "Escape") input.blur();
      else return;
      event.preventDefault();
    };
  },

  /** By heading, all that can be found, as {label, text, open}. */
  candidates() {
    const rowsOf = (view) =>
      view.rows.flatMap((row, at) => {
        const open = () => (view.moveCursor(at), view.activate(at));
        const text = row.text.trim().replace(/\t+/g, " ");
        return row.number === undefined ? [] : { label: row.number, text, open };
      });
    const inView = codeInView();
    return {
      Source: rowsOf(source.view),
      Launches: data.launches.map(({ number, name, computes, result }) => ({
        label: number,
        text: `${name}  ${computes}  ${shortType(result)}`,
        open: () => chooseLaunch(number, null, state.view === "graph" ? {} : { view: "launches" }),
      })),
      Passes: data.stages.map(({ key }) => ({
        text: key,
        open: () => go({ view: "passes", pass: key }),
      })),
      "The code in view": inView ? rowsOf(inView) : [],
    };
  },

  list(query, limits = {}) {
    this.options = [];
    const sections = Object.entries(query ? this.candidates() : {}).map(([heading, all]) => {
      const found = all.filter(({ text }) => text.toLowerCase().includes(query));
      const limit = limits[heading] ?? MOST_RESULTS;
      const options = found.slice(0, limit).map((x) => this.option(x, query));
      if (found.length > limit) {
        const at = this.options.length + limit;
        const onmousedown = (event) => {
          event.preventDefault();
          this.list(query, { ...limits, [heading]: 8 * limit });
          this.select(at);
        };
        const label = [make("span.quiet", "⋯"), `${found.length - limit} more`];
        options.push(make("div", { role: "option", onmousedown }, label));
      }
      this.options.push(...options);
      return found.length > 0 && [make("h3", heading), options];
    });
    fill(byId("results"), sections, !this.options.length && make("p.notice", "Nothing found."));
    byId("results").hidden = !query;
    byId("query").ariaExpanded = Boolean(query);
    this.select(0);
  },

  option({ label, text, open }, query) {
    const start = text.toLowerCase().indexOf(query);
    const before = start > 40 ? `…${text.slice(start - 30, start)}` : text.slice(0, start);
    const stop = start + query.length;
    const onmousedown = (event) => {
      event.preventDefault();
      byId("query").blur();
      open();
    };
    return make(
      "div",
      { role: "option", onmousedown },
      make("span.quiet", label),
      make("code.clipped", before, make("mark", text.slice(start, stop)), text.slice(stop)),
    );
  },

  select(at) {
    this.selected = (at + this.options.length) % this.options.length;
    this.options.forEach((option, at) => (option.ariaSelected = at === this.selected));
    this.options[this.selected]?.scrollIntoView({ block: "nearest" });
  },
};
