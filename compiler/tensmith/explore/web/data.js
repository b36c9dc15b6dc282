// Unpacks what `record.py` has written: the index at once, and each chunk when it is first shown.
"use strict";

const data = {};
const chunks = new Map();

function unpack(id) {
  const letters = atob(byId(id).textContent);
  const bytes = new Uint8Array(letters.length);
  for (let at = 0; at < bytes.length; at++) bytes[at] = letters.charCodeAt(at);
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"));
  return new Response(stream).json();
}

/** The lines of a chunk, as {text, group}. A group is a list of origins. */
function linesOf(number) {
  const rows = ({ lines, groups }) => lines.map((text, at) => ({ text, group: groups[at] ?? 0 }));
  if (!chunks.has(number)) chunks.set(number, unpack(`chunk${number}`).then(rows));
  return chunks.get(number);
}

async function loadIndex() {
  Object.assign(data, await unpack("index"));
  data.origins = data.origins.map(([place, within, node, firstNode], number) => {
    return { number, place, within, node, firstNode };
  });
  data.computing = new Set(data.origins.filter((x) => x.node !== null).map((x) => x.place));
  indexStages();
  indexNodes();
  const remarks = data.lint ? [...data.lint.remarks, ...data.lint.notes] : [];
  data.launches = data.launches.map((launch, number) => ({
    ...launch,
    number,
    name: launch.kernel.replace(/^tsm_/, ""),
    remarks: remarks.filter((remark) => remark.launches.includes(number)),
    total: data.call ? launch.seconds * launch.runs : null,
    ofRoofline:
      launch.seconds && launch.roofline_seconds ? launch.roofline_seconds / launch.seconds : null,
  }));
  for (const x of data.launches) x.lint = [...new Set(x.remarks.map((y) => y.kind))].join(", ");
  data.seconds = data.launches.reduce((sum, launch) => sum + launch.total, 0);
  data.longest = data.launches.reduce((most, launch) => Math.max(most, launch.total), 0);
}

/** A pass that runs again is `name.2` in links. One that changes nothing is idle. */
function indexStages() {
  const runs = new Map();
  data.stages.forEach((stage, at) => {
    runs.set(stage.name, (runs.get(stage.name) ?? 0) + 1);
    stage.key = runs.get(stage.name) > 1 ? `${stage.name}.${runs.get(stage.name)}` : stage.name;
    stage.before = data.stages[at - 1];
    stage.isIdle = stage.groups === null;
    stage.groups ??= stage.before.groups;
    const lines = (marks) =>
      (stage.changes ?? []).reduce((sum, [mark, count]) => sum + count * marks.includes(mark), 0);
    [stage.added, stage.removed] = [lines("+~"), lines("-~")];
  });
}

/** A node has its capsule, and its op's short name, from its audit group. */
function indexNodes() {
  const listed = new Map(data.plan.nodes.map((node) => [node.id, node]));
  data.nodes = new Map();
  for (const { nodes, op, capsule } of data.plan.groups) {
    for (const id of nodes) {
      data.nodes.set(id, { types: [], operands: [], ...listed.get(id), id, op, capsule });
    }
  }
}

/** Those of these numbers that the plan has. A node that a pass has removed is not in it. */
const nodesOf = (ids) => [...ids].map((id) => data.nodes.get(id)).filter(Boolean);
