// Starts the page, draws its state, and handles the keys.
"use strict";

const VIEWS = { passes, graph, launches };
let drawing = Promise.resolve();
let drawnPick = null;

/** A saved program has no passes. */
function viewLabels() {
  return { ...(data.stages.length && { passes: "Passes" }), graph: "Graph", launches: "Launches" };
}

function codeInView() {
  if (state.view === "passes") return passes.view;
  return state.view === "launches" && launches.tab() !== "capsules" ? launches.view : null;
}

async function drawNow(from) {
  const labels = viewLabels();
  if (!Object.hasOwn(labels, state.view)) [state.view] = Object.keys(labels);
  if (choice?.pick !== state.pick) choice = new Choice(state.pick);
  if (!/^\d+$/.test(state.launch)) state.launch = "";
  const tabs = byId("views");
  const hadFocus = tabs.contains(document.activeElement);
  fill(
    tabs,
    tabButtons(labels, state.view, (view) => go({ view })),
  );
  if (hadFocus) tabs.querySelector('[aria-selected="true"]').focus({ preventScroll: true });
  for (const name in VIEWS) byId(name).hidden = name !== state.view;
  source.draw(from, drawnPick !== (drawnPick = state.pick));
  trail.draw();
  await VIEWS[state.view].draw(from);
}

// A view may wait for its chunks, so each drawing waits for the one before.
draw = (from) => (drawing = drawing.then(() => drawNow(from)).catch(reportError));

function drawHeader() {
  const { plan, call } = data;
  const sizes = Object.entries(call?.sizes ?? {}).map(([name, size]) => `${name} = ${size}`);
  const facts = [
    plan.target,
    `profile ${plan.policy.profile}`,
    counted(data.launches.length, "launch", "launches"),
    call && `${duration(call.seconds)} a call${call.isRandom ? " on random inputs" : ""}`,
    ...sizes,
    typeof plan.workspace_bytes === "number" && `workspace ${scaled(plan.workspace_bytes, "B")}`,
    !call && `not timed: ${data.untimed.split("\n")[0]}`,
  ];
  const name = data.name.split("/").at(-1);
  fill(byId("name"), name).title = printable(data.name);
  fill(byId("facts"), facts.filter(Boolean).join(" · "));
  document.title = `${printable(name)} · Tensmith`;
}

function toggleTheme() {
  const { dataset } = document.documentElement;
  const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  dataset.theme = (dataset.theme ?? system) === "dark" ? "light" : "dark";
}

const KEYS = {
  1: () => go({ view: "passes" }),
  2: () => go({ view: "graph" }),
  3: () => go({ view: "launches" }),
  j: () => source.view.stepChoice(1),
  k: () => source.view.stepChoice(-1),
  "]": () => VIEWS[state.view].step(1),
  "[": () => VIEWS[state.view].step(-1),
  n: () => (codeInView() ?? source.view).stepMarks(1),
  p: () => (codeInView() ?? source.view).stepMarks(-1),
  d: () => VIEWS[state.view].toggle?.(),
  w: () => document.body.classList.toggle("unwrapped"),
  t: toggleTheme,
  "/": () => byId("query").select(),
  "?": () => byId("keys").showModal(),
  Escape: () => choose(""),
};

function onKey(event) {
  // Some keyboards type brackets with AltGr, which may count as both Ctrl and Alt.
  const isShortcut = event.metaKey || (event.ctrlKey && !event.altKey);
  if (isShortcut || event.target.closest("input, dialog")) return;
  const inList = event.target.closest("#pass-list, #graph, #launch-table");
  const action =
    KEYS[inList ? ({ ArrowDown: "]", ArrowUp: "[" }[event.key] ?? event.key) : event.key] ??
    (event.key === "Enter" && inList === byId("graph") && KEYS[3]);
  if (action) {
    event.preventDefault();
    action();
  }
}

function startDivider() {
  const divider = byId("divider");
  divider.onpointerdown = (event) => {
    event.preventDefault();
    divider.setPointerCapture(event.pointerId);
  };
  divider.onpointermove = ({ pointerId, clientX }) => {
    if (divider.hasPointerCapture(pointerId)) byId("left").style.width = `${clientX}px`;
  };
}

function drawFragment() {
  readFragment();
  return draw(null);
}

async function start() {
  await loadIndex();
  drawHeader();
  source.start();
  search.start();
  startDivider();
  byId("theme").onclick = toggleTheme;
  byId("show-keys").onclick = KEYS["?"];
  addEventListener("keydown", onKey);
  addEventListener("hashchange", drawFragment);
  await drawFragment();
}

const started = start().catch((error) => {
  fill(byId("facts"), `This browser cannot show the page: ${error}`);
  throw error;
});
