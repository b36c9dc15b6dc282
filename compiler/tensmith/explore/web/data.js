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
  data.origins = data.origins.map(([place, within, node]) => ({ place, within, node }));
  indexStages();
  indexNodes();
  data.launches = data.plan.launches.map((launch, number) => ({
    ...launch,
    ...data.launches[number],
    number,
    name: launch.kernel.replace(/^tsm_/, ""),
    total: data.call ? launch.seconds * launch.runs : null,
    ofRoofline:
      launch.seconds && launch.roofline_seconds ? launch.roofline_seconds / launch.seconds : null,
  }));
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

/** The plan lists one node for each op, and an op that a rewrite has made stands for several. */
function indexNodes() {
  data.nodes = new Map(data.plan.nodes.map((node) => [node.id, node]));
  data.auditGroups = new Map();
  for (const group of data.plan.groups) {
    for (const node of group.nodes) data.auditGroups.set(node, group);
  }
}

/** The audit groups of these nodes, each once. A group is what one capsule computes. */
function auditGroupsOf(nodes) {
  return [...new Set([...nodes].map((node) => data.auditGroups.get(node)).filter(Boolean))];
}

/** The plan's record of the op that stands for an audit group. */
const nodeOf = (group) => group.nodes.map((id) => data.nodes.get(id)).findLast(Boolean);
