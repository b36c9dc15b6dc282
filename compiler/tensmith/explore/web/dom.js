// Makes elements, and spells figures. Strings reach the page only through here, and only as text.
"use strict";

const byId = (id) => document.getElementById(id);

/** With escapes for what a browser would obey or hide, such as a change of direction. */
function printable(text) {
  const escaped = (letter) => `\\u${letter.codePointAt(0).toString(16).padStart(4, "0")}`;
  return String(text).replace(/(?![\t\n])[\p{Cc}\p{Cf}\p{Cs}\u2028\u2029]/gu, escaped);
}

/** Children may be nested in lists, and those that are null or false are left out. */
function fill(element, ...children) {
  const nodes = document.createDocumentFragment();
  for (const child of children.flat(Infinity)) {
    if (child != null && child !== false) {
      nodes.append(child instanceof Node ? child : printable(child));
    }
  }
  element.replaceChildren(nodes);
  return element;
}

/** `make("td.right", {title: "…", onclick() {}, style: {…}}, "text")`, or with no table. */
function make(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = ["svg", "path", "circle", "marker"].includes(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  if (classes.length) element.classList.add(...classes);
  const settings = children[0]?.constructor === Object ? children.shift() : {};
  for (const [name, value] of Object.entries(settings)) {
    if (name.startsWith("on")) element[name] = value;
    else if (name === "style") Object.assign(element.style, value);
    else if (value != null) element.setAttribute(name, printable(value));
  }
  return children.length ? fill(element, children) : element;
}

/** Buttons of which one is selected. `labels` has the text for each value. */
function tabButtons(labels, selected, select) {
  return Object.entries(labels).map(([value, label]) =>
    make(
      "button",
      { role: "tab", "aria-selected": value === selected, onclick: () => select(value) },
      label,
    ),
  );
}

/** A list of [name, content], without those that have none. */
function pairs(rows) {
  const filled = rows.filter(([, content]) => content && content.length !== 0);
  return make(
    "dl.pairs",
    filled.map(([name, content]) => [make("dt", name), make("dd", content)]),
  );
}

const counted = (count, noun, plural = `${noun}s`) => `${count} ${count === 1 ? noun : plural}`;
const percent = (share) => `${(100 * share).toFixed(share < 0.1 ? 1 : 0)}%`;

/** Three digits and a prefix. */
function scaled(count, unit, prefixes = ["", "k", "M", "G", "T", "P"]) {
  let at = 0;
  for (; count >= 999.5 && at < prefixes.length - 1; at++) count /= 1000;
  return `${Number(count.toPrecision(3))} ${prefixes[at]}${unit}`;
}

const duration = (seconds) => scaled(seconds * 1e9, "s", ["n", "µ", "m", ""]);

/** `tensor<2x[n]xf32>` as `2x[n]xf32`, and without long expressions. */
const shortType = (type) =>
  type.replace(/tensor<(.*?)>(?=, |$)/g, "$1").replace(/\[[^\]]{13,}\]/g, "[…]");
