// One launch, under the table: its figures and capsules, its fused kernel, loops and code.
"use strict";

const CODE_NAMES = { asm: "Assembly", ptx: "PTX", hip: "HIP", metal: "Metal", wgsl: "WGSL" };

const launches = {
  view: new CodeView(byId("launch-code"), (row) => chooseOrigins(row.origins, launches)),
  shown: null,

  step: (step) => launchTable.step(step),

  /** Another provider's launch has no loops, and a saved program no IR. */
  tabsOf(launch) {
    const code = CODE_NAMES[data.language] ?? "Code";
    const texts = Object.entries({ fused: "Kernel", loops: "Loops", code });
    const own = texts.filter(([key]) => launch[key] != null);
    return { capsules: "Capsules", ...Object.fromEntries(own) };
  },

  tab() {
    return openLaunch() && Object.hasOwn(this.tabsOf(openLaunch()), state.tab)
      ? state.tab
      : "capsules";
  },

  toggle() {
    const keys = Object.keys(this.tabsOf(openLaunch() ?? {}));
    go({ tab: keys[(keys.indexOf(this.tab()) + 1) % keys.length] });
  },

  async draw(from) {
    const [launch, tab] = [openLaunch(), this.tab()];
    fill(byId("untimed"), make("b", "No times: "), data.untimed).hidden = !data.untimed;
    launchTable.draw();
    byId("launch-details").hidden = tab !== "capsules";
    byId("launch-code").hidden = tab === "capsules";
    if (!launch) return fill(byId("launch-head"), "This program launches nothing.");
    const buttons = tabButtons(this.tabsOf(launch), tab, (tab) => go({ tab }));
    fill(
      byId("launch-head"),
      make("h2", `Launch ${launch.number}`),
      make("code.quiet.clipped", launch.kernel),
      make("div.tabs.push", { role: "tablist" }, buttons),
    );
    if (tab === "capsules") return fill(byId("launch-details"), this.details(launch));
    const isNew = this.shown !== (this.shown = `${launch.number} ${tab}`);
    if (isNew) this.view.show(await this.rowsOf(launch, tab));
    if (from !== launches) this.view.cursor = -1;
    // To mark every line of the chosen launch would say nothing.
    const marks = choice.kind !== "launch";
    this.view.mark((row) => marks && choice.hasAny(row.origins) && "marked");
    if (from !== launches) this.view.reveal(this.view.marked().filter((at) => at > 0));
    if (isNew && tab === "code") {
      const start = new RegExp(`\\b${launch.kernel.replace(/\W/g, "")}[(:]`);
      this.view.reveal([
        Math.max(
          this.view.rows.findIndex((row) => start.test(row.text)),
          0,
        ),
      ]);
    }
  },

  /** Equal launches share their loops, so a line keeps only the origins of this one. */
  async rowsOf(launch, tab) {
    const [chunk, start, stop] = [launch[tab]].flat();
    const lines = (await linesOf(chunk)).slice(start, stop);
    const [own, indent] = [new Set(launch.sources), /^ */.exec(lines[0].text)[0].length];
    const isAssembly = ["cpu", "cuda"].includes(data.plan.policy.device);
    const language = tab !== "code" ? "ir" : isAssembly ? "assembly" : "c";
    return lines.map(({ text, group }, at) => {
      const origins = data.groups[group].filter((x) => tab === "fused" || own.has(x) || !own.size);
      const canChoose = origins.length > 0;
      return { text: text.slice(indent), number: at + 1, language, origins, canChoose };
    });
  },

  details(launch) {
    const settings = Object.entries(launch.schedule).map(([name, value]) =>
      make("code.chip", `${name} = ${JSON.stringify(value)}`),
    );
    const codeOf = (x) => x.sharing ?? x.kernel;
    const sharing = data.launches.filter((x) => codeOf(x) === codeOf(launch) && x !== launch);
    const passed = Object.entries(launch.passed ?? {}).map(([name, size]) =>
      make("code.chip", `${name} = ${size}`),
    );
    const viewed = launch.nodes.filter((node) => !launch.own.includes(node));
    const expression = (count) => typeof count === "string" && make("code", count);
    const figures = this.figures(launch);
    const methods = [...new Set(launch.instructions), ...(launch.products ?? [])];
    return [
      figures.length > 0 && make("div.figures", figures),
      this.capsules(launch),
      pairs([
        ["Result", [make("code.type", launch.result), launch.in_place && ", in place"]],
        ["FLOP", expression(launch.operations)],
        ["Bytes", expression(launch.bytes)],
        ["Reads the layout of", chips(nodesOf(viewed), nodeChip)],
        ["Copies", launch.copy],
        [
          "Runs",
          (launch.needed ?? 1) !== 1 && ["only where ", make("code", launch.needed), " is 1"],
        ],
        ["Multiplies by", methods.join(", ")],
        [
          launch.tuned ? "Tuned schedule" : "Schedule",
          settings.length > 0 && make("div.chips", settings),
        ],
        ["Rewrites", remarksOn(new Set(launch.own))],
        ["Lint", data.lint && this.lint(launch)],
        ["Same code", chips(sharing, trail.launchChip)],
        ["Sizes passed", passed.length > 0 && make("div.chips", passed)],
      ]),
    ];
  },

  lint({ remarks }) {
    const { assumed, sizes, unchecked } = data.lint;
    const guesses = assumed.map((name) => `${name} = ${sizes[name]}`).join(", ");
    return [
      remarks.map(({ kind, message }) => make("p", make("b", kind), `: ${message}`)),
      !remarks.length && make("p", "No remarks."),
      guesses && make("p.quiet", `It has assumed ${guesses}. --dim gives other sizes.`),
      unchecked.map((what) => make("p.quiet", `Not checked: ${what}`)),
    ];
  },

  figures({ seconds, runs, operations, bytes, intensity, ofRoofline, ...launch }) {
    const amount = (count, unit, label) => {
      const rate = seconds ? ` · ${scaled(count / seconds, `${unit}/s`)}` : "";
      return typeof count === "number" && [scaled(count, unit), label + rate];
    };
    const figures = [
      runs > 0 && [duration(seconds), runs > 1 ? `each of ${runs} runs` : "median time"],
      runs === 0 && ["not run", "on these inputs"],
      ofRoofline && [
        percent(ofRoofline),
        `of the roofline · ${duration(launch.roofline_seconds)}, by ${launch.bound_by}`,
      ],
      amount(operations, "FLOP", "arithmetic"),
      amount(bytes, "B", "memory"),
      intensity && [Number(intensity.toPrecision(3)), "FLOP per byte"],
    ];
    const tile = ([figure, label]) => make("div", make("b", figure), make("span", label));
    return figures.filter(Boolean).map(tile);
  },

  capsules(launch) {
    const row = (node) => {
      const { trust, contracts = [] } = data.plan.capsules[node.capsule];
      const claims = contracts.map(({ claim, evidence }) =>
        make("li", claim, make("span.quiet", ` ${evidence?.kind}: ${evidence?.detail}`)),
      );
      const summary = make("summary", make("code", node.capsule));
      const isChosen = choice.kind !== "launch" && choice.nodes.has(node.id);
      return make(
        isChosen ? "tr.marked" : "tr",
        make("td", nodeChip(node)),
        make("td", make("details", summary, make("ul", claims))),
        make("td", trust),
        make("td", data.numerics[node.capsule]),
      );
    };
    const headings = ["Node", "Capsule and its contracts", "Trust", "Numerics"];
    const rows = nodesOf(launch.own).map(row);
    return (
      rows.length > 0 &&
      make(
        "table.capsules",
        make(
          "tr",
          headings.map((x) => make("th", x)),
        ),
        rows,
      )
    );
  },
};
