// A model's nodes that compute nothing. The import has evaluated them, as it does shapes, or has
// made them part of a later node's op, as it does the steps of a layer norm.
"use strict";

/** It may still have a place, that of a constant or a weight. */
const isTakenIn = (place) => place === null || !data.computing.has(place);

/** The rows that these lead to along the model's tensors, through rows that are taken in.
 * `from` and `to` are "inputs" and "outputs", in the direction of the walk. */
function reachedRows(file, rows, from, to) {
  const named = file.rows.flatMap((row) => row[1][to].map((name) => ({ name, row })));
  const byName = Map.groupBy(named, ({ name }) => name);
  const reached = new Set(rows);
  for (const row of reached) {
    if (!isTakenIn(row[2]) && !rows.includes(row)) continue;
    for (const name of row[1][from]) byName.get(name)?.forEach((next) => reached.add(next.row));
  }
  return [...reached];
}

/** This row, those whose ops have taken it in, and those on the way. */
const rowsTaking = (file, row) => reachedRows(file, [row], "outputs", "inputs");

/** The numbers of the rows that have gone into the ops at these places. */
function rowsTakenBy(file, places) {
  const own = file.rows.filter(([, , place]) => places.has(place));
  const taken = reachedRows(file, own, "inputs", "outputs").filter((row) => isTakenIn(row[2]));
  return new Set(taken.map(([number]) => number));
}
