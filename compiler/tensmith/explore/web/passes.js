// The list of passes, and the IR after one of them: whole, or as what it has changed.
"use strict";

const CONTEXT_ROWS = 3;

const passes = {
  view: new CodeView(byId("pass-code"), (row) => chooseOrigins(data.groups[row.group], passes)),
  showsIdle: false,
  shown: null,

  stage() {
    return data.stages.find((stage) => stage.key === state.pass) ?? data.stages[0];
  },

  step(step) {
    const stages = data.stages.filter((stage) => !stage.isIdle || stage === this.stage());
    const next = stages[stages.indexOf(this.stage()) + step];
    if (next) go({ pass: next.key });
  },

  toggle() {
    go({ show: state.show === "whole" ? "changes" : "whole" });
  },

  async draw(from) {
    const stage = this.stage();
    const isDiff = state.show !== "whole" && stage.changes !== null;
    const key = `${stage.key} ${isDiff} ${state.pick}`;
    if (key === this.shown) return;
    const isSameStage = this.shown?.startsWith(`${stage.key} ${isDiff} `);
    this.shown = key;
    this.drawList();
    this.drawHead(stage, isDiff);
    if (!isSameStage || (isDiff && from !== passes && state.pick)) {
      this.rows = await (isDiff ? changedRows(stage) : wholeRows(stage));
      this.view.show(isDiff ? this.folded() : this.rows);
    } else if (from !== passes) {
      this.view.cursor = -1;
    }
    this.mark();
    const marked = this.view.marked();
    const ops = marked.filter((at) => !/^ *graph\.(audit|remark) /.test(this.view.rows[at].text));
    if (from !== passes) this.view.reveal(ops.length ? ops : marked);
  },

  mark() {
    this.view.mark((row) => choice.groups[row.group] && "marked");
  },

  /** What has changed or is marked stays in sight, with some rows around it. */
  folded() {
    const { rows } = this;
    const inSight = rows.map((row) => row.isHead);
    rows.forEach((row, at) => {
      if (row.kind || choice.groups[row.group]) {
        inSight.fill(true, Math.max(at - CONTEXT_ROWS, 0), at + CONTEXT_ROWS + 1);
      }
    });
    const shown = [];
    for (let start = 0, stop; start < rows.length; start = stop) {
      for (stop = start + 1; !inSight[start] && stop < rows.length && !inSight[stop];) stop++;
      shown.push(stop - start > 1 ? this.fold(start, stop) : rows[start]);
    }
    return shown;
  },

  fold(start, stop) {
    const open = () => {
      const rows = this.view.rows.flatMap((x) => (x === row ? this.rows.slice(start, stop) : x));
      this.view.show(rows, { keepPlace: true });
      this.mark();
    };
    const row = { kind: "fold", sign: "⋯", text: `${stop - start} unchanged lines`, open };
    return row;
  },

  drawHead(stage, isDiff) {
    const labels = { changes: "Changes", whole: "Whole" };
    const buttons = tabButtons(labels, isDiff ? "changes" : "whole", (show) => go({ show }));
    const summary = stage.summary
      .split("`")
      .map((part, at) => (at % 2 ? make("code", part) : part));
    const facts = [
      stage.seconds !== null && duration(stage.seconds),
      stage.isIdle && "changes nothing",
      choice.origins.size > 0 && counted(choice.linesIn(stage), "marked line"),
    ];
    fill(
      byId("pass-head"),
      make(
        "div",
        make("h2", stage.name),
        make("span.quiet.clipped", facts.filter(Boolean).join(" · ")),
        stage.changes && make("div.switch.push", { role: "tablist" }, buttons),
      ),
      make("p.quiet.clipped", { title: stage.summary }, summary),
    );
  },

  drawList() {
    const [list, current] = [byId("pass-list"), this.stage()];
    const item = (stage) => {
      const button = make(
        "button",
        { title: stage.summary, onclick: () => go({ pass: stage.key }) },
        make("span.dot"),
        make("span.clipped", stage.name),
        make("small.plus.push", stage.added > 0 && `+${stage.added}`),
        make("small.minus", stage.removed > 0 && `−${stage.removed}`),
      );
      button.classList.toggle("idle", stage.isIdle);
      button.classList.toggle("current", stage === current);
      button.classList.toggle("marked", choice.linesIn(stage) > 0);
      return button;
    };
    const onclick = () => {
      this.showsIdle = !this.showsIdle;
      this.drawList();
    };
    const idle = data.stages.filter((stage) => stage.isIdle).length;
    const label = `${this.showsIdle ? "Hide" : "Show"} ${idle} that change nothing`;
    const stages = data.stages.filter((x) => this.showsIdle || !x.isIdle || x === current);
    const hadFocus = list.contains(document.activeElement);
    fill(list, stages.map(item), make("button.more", { onclick }, label));
    if (hadFocus) list.querySelector(".current").focus({ preventScroll: true });
    list.querySelector(".current").scrollIntoView({ block: "nearest" });
  },
};
