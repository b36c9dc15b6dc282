// Any number of lines, of which only the blocks near the window have elements.
//
// A row is {text, number, language} and may have a `kind`, which is its class, a `sign`, a
// function for its `content`, and one to `open` it. A row that `canChoose` goes to `onChoose`.
"use strict";

const BLOCK_ROWS = 48;
const ROW_PIXELS = 18; // of a row that does not wrap
const TICKS = 200;

class CodeView {
  rows = [];
  marks = [];
  blocks = [];
  cursor = -1;

  constructor(element, onChoose) {
    this.onChoose = onChoose;
    this.lines = make("div.lines", { tabindex: 0, onkeydown: (event) => this.onKey(event) });
    this.ticks = make("div.ticks");
    fill(element, this.lines, this.ticks).classList.add("code");
    this.observer = new IntersectionObserver(
      (entries) => entries.forEach((x) => this.setBlock(x.target.number, x.isIntersecting)),
      { root: this.lines, rootMargin: "1000px" },
    );
  }

  show(rows, { keepPlace = false } = {}) {
    const anchor = keepPlace && this.rowsInSight()[0];
    const offset = anchor && this.top(anchor.element);
    Object.assign(this, { rows, marks: [], cursor: -1 });
    this.observer.disconnect();
    this.blocks = Array.from({ length: Math.ceil(rows.length / BLOCK_ROWS) }, (_, number) => {
      const height = ROW_PIXELS * Math.min(BLOCK_ROWS, rows.length - number * BLOCK_ROWS);
      return Object.assign(make("div", { style: { height: `${height}px` } }), { number });
    });
    const largest = rows.reduce((most, row) => Math.max(most, row.number ?? 0), 10);
    this.lines.style.setProperty("--digits", String(largest).length);
    fill(this.lines, this.blocks).scrollTo(0, 0);
    this.blocks.forEach((block) => this.observer.observe(block));
    this.setBlock(0, true);
    if (anchor) this.scrollTo(anchor.at, offset);
  }

  /** An emptied block keeps its height, so nothing moves. */
  setBlock(number, isFilled) {
    const block = this.blocks[number];
    if (!block || isFilled === block.hasChildNodes() || (!isFilled && !block.offsetHeight)) return;
    const first = number * BLOCK_ROWS;
    block.style.height = isFilled ? "" : `${block.offsetHeight}px`;
    const rows = isFilled ? this.rows.slice(first, first + BLOCK_ROWS) : [];
    fill(
      block,
      rows.map((row, at) => this.elementFor(row, first + at)),
    );
  }

  elementFor(row, at) {
    const text = make("span.text", row.content?.() ?? coloured(row.text, row.language));
    text.style.setProperty("--indent", Math.min(/^ */.exec(row.text)[0].length, 24));
    const sign = row.sign === undefined ? null : make("span.sign", row.sign);
    const onclick = () => getSelection().isCollapsed && this.activate(at);
    const element = make("div", { onclick }, make("span.gutter", row.number), sign, text);
    element.className = this.classesOf(at);
    return element;
  }

  classesOf(at) {
    const { kind, canChoose, open } = this.rows[at];
    const states = [(canChoose || open) && "choosable", at === this.cursor && "cursor"];
    return ["line", kind, this.marks[at], ...states].filter(Boolean).join(" ");
  }

  activate(at) {
    const row = this.rows[at];
    if (row.open) return row.open();
    if (!row.canChoose) return;
    this.cursor = at;
    this.onChoose(row);
  }

  /** `markOf` gives a row's class: "marked", "around", or none. */
  mark(markOf) {
    this.marks = this.rows.map(markOf);
    this.repaint();
    const ticks = new Set(this.marked().map((at) => Math.floor((TICKS * at) / this.rows.length)));
    const tick = (at) => make("div", { style: { top: `${(100 * at) / TICKS}%` } });
    fill(this.ticks, this.lines.scrollHeight > this.lines.clientHeight && [...ticks].map(tick));
  }

  repaint() {
    for (const { element, at } of this.filledRows()) element.className = this.classesOf(at);
  }

  marked() {
    return [...this.marks.keys()].filter((at) => this.marks[at] === "marked");
  }

  filledRows() {
    return this.blocks.flatMap(({ children, number }) =>
      [...children].map((element, at) => ({ element, at: number * BLOCK_ROWS + at })),
    );
  }

  top(element) {
    return element.getBoundingClientRect().top - this.lines.getBoundingClientRect().top;
  }

  rowsInSight() {
    const bottom = this.lines.clientHeight - ROW_PIXELS;
    return this.filledRows().filter(
      ({ element }) => this.top(element) >= 0 && this.top(element) < bottom,
    );
  }

  scrollTo(at, offset) {
    const number = Math.floor(at / BLOCK_ROWS);
    for (const near of [number - 1, number, number + 1]) this.setBlock(near, true);
    const element = this.blocks[number]?.children[at % BLOCK_ROWS];
    if (element) this.lines.scrollTop += this.top(element) - offset;
  }

  /** Scrolls to the first of these rows, unless one of them is in sight. */
  reveal(rows) {
    const inSight = new Set(this.rowsInSight().map((row) => row.at));
    if (rows.length && !rows.some((at) => inSight.has(at))) {
      this.scrollTo(rows[0], this.lines.clientHeight / 4);
    }
  }

  moveCursor(at) {
    this.cursor = at;
    this.repaint();
    if (at >= 0) this.reveal([at]);
  }

  /** To the start of the next or previous run of marked rows, round the end. */
  stepMarks(step) {
    const starts = this.marked().filter((at) => this.marks[at - 1] !== "marked");
    const next =
      step > 0 ? starts.find((at) => at > this.cursor) : starts.findLast((at) => at < this.cursor);
    this.moveCursor(next ?? starts.at(step > 0 ? 0 : -1) ?? -1);
  }

  /** Chooses the next or previous row that can be. */
  stepChoice(step) {
    const nearby = this.marked().at(step > 0 ? -1 : 0) ?? (this.rowsInSight()[0]?.at ?? 0) - step;
    const start = this.cursor >= 0 ? this.cursor : nearby;
    for (let at = start + step; this.rows[at]; at += step) {
      if (this.rows[at].canChoose) {
        this.moveCursor(at);
        return this.activate(at);
      }
    }
  }

  onKey(event) {
    const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
    if (step && this.rows.some((row) => row.canChoose)) {
      event.preventDefault();
      this.stepChoice(step);
    }
  }
}
