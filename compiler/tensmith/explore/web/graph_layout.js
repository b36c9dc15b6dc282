// Places the graph. Launches run from top to bottom in their order, so a loop or a branch is a
// frame around some rows. Neighbours that do not read each other share a row. An edge that skips
// rows takes a lane beside them, which all edges from its vertex share.
"use strict";

const GAP = { across: 18, down: 34, lane: 9, frame: 12, label: 26 };
const WIDEST_ROW = 760;

/** The loops and sides of branches, outer ones first, as {label, first, last} launches. */
function regionsOf(plan) {
  const loops = plan.loops.map(({ launches }) => ["loop", launches]);
  const sides = (plan.branches ?? []).flatMap(({ launches }) => [
    ["if true", launches[0]],
    ["if false", launches[1]],
  ]);
  return [...loops, ...sides]
    .filter(([, launches]) => launches?.length)
    .map(([label, launches]) => ({ label, first: launches[0], last: launches.at(-1) }))
    .sort((x, y) => x.first - y.first || y.last - x.last);
}

/** Inputs stand just before their first reader, outputs just after their last maker, and both
 * outside every frame. A condition stands where it is asked. */
function inOrder(vertices, launches, regions) {
  const around = (at) => regions.filter((x) => x.first <= at && at <= x.last);
  const places = new Map();
  for (const { number, port } of vertices) {
    if (!port) places.set(number, number);
    else if (port.kind === "condition") places.set(number, port.before - 0.4);
  }
  const inputs = new Map();
  for (const [number, at] of places) {
    const before = (around(at)[0]?.first ?? at) - 0.05;
    for (const read of vertices[number].reads.filter((read) => read >= launches)) {
      inputs.set(read, Math.min(inputs.get(read) ?? before, before));
    }
  }
  const placeOf = ({ number, port, reads }) => {
    if (places.has(number)) return places.get(number);
    if (port.kind === "input") return inputs.get(number) ?? -1;
    const maker = Math.max(-1, ...reads.map((read) => placeOf(vertices[read])));
    return (around(maker)[0]?.last ?? maker) + 0.01;
  };
  return vertices
    .map((vertex) => ({ vertex, at: placeOf(vertex), regions: around(placeOf(vertex)) }))
    .sort((x, y) => x.at - y.at);
}

function inRows(placed) {
  const rows = [];
  for (const { vertex, regions } of placed) {
    const row = rows.at(-1);
    const joins =
      row?.regions.at(-1) === regions.at(-1) &&
      row?.width + GAP.across + vertex.width <= WIDEST_ROW &&
      !row.vertices.some((other) => vertex.reads.includes(other.number));
    if (!joins) rows.push({ vertices: [], regions, width: -GAP.across, lanes: new Set() });
    rows.at(-1).vertices.push(vertex);
    rows.at(-1).width += GAP.across + vertex.width;
    vertex.row = rows.length - 1;
  }
  return rows;
}

/** Gives rows their top and bottom, vertices their x and y, and regions their top and bottom. */
function stack(rows, vertices) {
  let y = 20;
  rows.forEach((row, at) => {
    const notIn = (other) => row.regions.filter((region) => !other?.regions.includes(region));
    row.top = y;
    for (const region of notIn(rows[at - 1])) [region.top, y] = [y, y + GAP.label];
    // A vertex stands below what it reads, so fewer edges cross.
    const pull = ({ reads }) =>
      reads.reduce((sum, x) => sum + (vertices[x].row === at - 1 ? vertices[x].x : 0), 0);
    let x = -row.width / 2;
    for (const vertex of row.vertices.toSorted((left, right) => pull(left) - pull(right))) {
      Object.assign(vertex, { x: x + vertex.width / 2, y });
      x += vertex.width + GAP.across;
    }
    y += Math.max(...row.vertices.map((vertex) => vertex.height));
    for (const region of notIn(rows[at + 1]).reverse()) region.bottom = y += GAP.frame;
    row.bottom = y;
    y += GAP.down;
  });
  return y;
}

/** The nearest x beside these rows that no other edge has taken. */
function takeLane(rows, prefersLeft) {
  const widest = rows.reduce((most, row) => Math.max(most, row.width), 0);
  for (let lane = Math.ceil(widest / 2 / GAP.lane) + 2; ; lane++) {
    for (const signed of prefersLeft ? [-lane, lane] : [lane, -lane]) {
      if (rows.every((row) => !row.lanes.has(signed))) {
        for (const row of rows) row.lanes.add(signed);
        return signed * GAP.lane;
      }
    }
  }
}

function route(vertices, rows) {
  const edges = vertices.flatMap((to) => to.reads.map((read) => ({ from: vertices[read], to })));
  const spans = [...Map.groupBy(edges, (edge) => edge.from)].map(([from, own]) => {
    const last = own.reduce((most, edge) => Math.max(most, edge.to.row), 0);
    return { from, skipped: rows.slice(from.row + 1, last) };
  });
  for (const { from, skipped } of spans.sort((x, y) => x.skipped.length - y.skipped.length)) {
    if (skipped.length) from.lane = takeLane(skipped, from.x < 0);
  }
  for (const [to, own] of Map.groupBy(edges, (edge) => edge.to)) {
    const comesFrom = ({ from }) => (to.row > from.row + 1 ? from.lane : from.x);
    const apart = Math.min(26, (0.7 * to.width) / own.length);
    own.sort((x, y) => comesFrom(x) - comesFrom(y));
    own.forEach((edge, at) => {
      edge.path = pathOf(edge, to.x + apart * (at - (own.length - 1) / 2), rows);
    });
  }
  return edges;
}

function pathOf({ from, to }, endX, rows) {
  const across = (row, startX, stopX) => {
    const [top, bottom] = [rows[row].bottom, rows[row].bottom + GAP.down];
    return `V${top} C${startX},${bottom - 10} ${stopX},${top + 4} ${stopX},${bottom - 6}`;
  };
  const way =
    to.row > from.row + 1
      ? `${across(from.row, from.x, from.lane)} ${across(to.row - 1, from.lane, endX)}`
      : across(from.row, from.x, endX);
  return `M${from.x},${from.y + from.height} ${way} V${to.y}`;
}

/** Vertices are {number, reads, width, height, port}, the launches first. x is 0 in the middle. */
function layOut(vertices, launches, regions) {
  const rows = inRows(inOrder(vertices, launches, regions));
  const height = stack(rows, vertices);
  const edges = route(vertices, rows);
  const lanesEnd = (row) => GAP.lane * Math.max(0, ...[...row.lanes].map(Math.abs));
  let half = rows.reduce((most, row) => Math.max(most, row.width / 2, lanesEnd(row)), 0);
  for (const region of regions) {
    const own = rows.filter((row) => row.regions.includes(region));
    const depth = (row) => row.regions.length - row.regions.indexOf(region);
    const reach = (row) => Math.max(row.width / 2, lanesEnd(row)) + GAP.frame * depth(row);
    region.half = own.reduce((most, row) => Math.max(most, reach(row)), 0);
    half = Math.max(half, region.half);
  }
  return { edges, height, half: half + 20 };
}
