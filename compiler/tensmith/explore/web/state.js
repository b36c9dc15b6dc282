// What the page shows. All of it stands in the address's fragment, so every view has a link.
"use strict";

const DEFAULTS = { view: "", pass: "", show: "changes", launch: "", tab: "capsules", pick: "" };
const state = { ...DEFAULTS };

/** Draws the state, and is told which pane has changed it. `main.js` sets it. */
let draw = async (from) => {};

function readFragment() {
  const given = new URLSearchParams(location.hash.slice(1));
  for (const key in DEFAULTS) state[key] = given.get(key) ?? DEFAULTS[key];
}

/** Only a change of view is a step for the Back button. */
function go(changes, from = null) {
  const isStep = "view" in changes && changes.view !== state.view;
  for (const key in changes) state[key] = String(changes[key]);
  const stated = Object.entries(state).filter(([key, value]) => value !== DEFAULTS[key]);
  const fragment = `${new URLSearchParams(stated)}`.replace(/%3A|%2C/g, decodeURIComponent);
  history[isStep ? "pushState" : "replaceState"](null, "", `#${fragment}`);
  return draw(from);
}
