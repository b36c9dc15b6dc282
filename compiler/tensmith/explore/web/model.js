// A model's nodes that leave no op. The import has evaluated them, as it does shapes, or has made
// them part of a later node's op, as it does the steps of a layer norm.
"use strict";

/** The rows that these lead to along the model's tensors, through rows that have no place.
 * `from` and `to` are "inputs" and "outputs", in the direction of the walk. */
function reachedRows(file, rows, from, to) {
  const named = file.rows.flatMap((row) => row[1][to].map((name) => ({ name, row })));
  const byName = Map.groupBy(named, ({ name }) => name);
  const reached = new Set(rows);
  for (const row of reached) {
    if (row[2] !== null && !rows.includes(row)) continue;
    for (const name of row[1][from]) byName.get(name)?.forEach((next) => reached.add(next.row));
  }
  return [...reached];
}

/** The rows whose ops have taken in this one. */
function rowsTaking(file, row) {
  return reachedRows(file, [row], "outputs", "inputs").filter(([, , place]) => place !== null);
}

/** The numbers of the rows that have gone into the ops at these places. */
function rowsTakenBy(file, places) {
  const own = file.rows.filter(([, , place]) => places.has(place));
  const taken = reachedRows(file, own, "inputs", "outputs").filter(([, , place]) => place === null);
  return new Set(taken.map(([number]) => number));
}
