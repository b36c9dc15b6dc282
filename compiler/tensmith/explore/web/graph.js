// Draws the graph: a card for each launch with its nodes, and the program's inputs and outputs.
"use strict";

const CARD = { width: 240, title: 27, node: 19, mostNodes: 8 }; // as in `graph.css`

const graph = {
  cards: null,

  step(step) {
    const next = data.launches[state.launch ? openLaunch()?.number + step : 0];
    if (next) chooseLaunch(next.number);
  },

  draw(from) {
    if (!this.cards) this.build();
    const marked = new Set(choice.launches.map((launch) => launch.number));
    for (const { element, launch, nodes } of this.cards) {
      element.classList.toggle("marked", marked.has(launch.number));
      element.classList.toggle("current", state.launch === String(launch.number));
      for (const [row, numbers] of nodes) {
        const isChosen = marked.has(launch.number) && numbers.some((x) => choice.nodes.has(x));
        row.classList.toggle("marked", isChosen);
      }
    }
    for (const { element, from, to } of this.edges) {
      const isMarked = marked.has(from.number) || marked.has(to.number);
      element.classList.toggle("marked", isMarked);
      if (isMarked) element.parentNode.append(element); // above the others in its lane
    }
    if (from !== graph && (state.launch || marked.size))
      this.reveal(this.cards[openLaunch()?.number]);
  },

  reveal(card) {
    const [box, frame] = [card?.element, byId("graph")].map((x) => x?.getBoundingClientRect());
    if (box && (box.top < frame.top || box.bottom > frame.bottom)) {
      card.element.scrollIntoView({ block: "center", inline: "nearest" });
    }
  },

  build() {
    this.cards = data.launches.map((launch) => this.card(launch));
    const vertices = [...this.cards, ...data.ports.map((port) => this.port(port))];
    vertices.forEach((vertex, number) =>
      Object.assign(vertex, { number, reads: data.reads[number] }),
    );
    const regions = regionsOf(data.plan);
    const { edges, height, half } = layOut(vertices, this.cards.length, regions);
    const box = (left, top, width, height) => ({
      left: `${half + left}px`,
      top: `${top}px`,
      width: `${width}px`,
      height: `${height}px`,
    });
    for (const { element, x, y, width, height } of vertices) {
      Object.assign(element.style, box(x - width / 2, y, width, height));
    }
    for (const edge of (this.edges = edges)) {
      edge.element = make("path", { d: edge.path, "marker-end": "url(#arrow)" });
    }
    const size = { markerWidth: 7, markerHeight: 7, markerUnits: "userSpaceOnUse" };
    const tip = { id: "arrow", refX: 6.5, refY: 3.5, orient: "auto", ...size };
    const lines = make(
      "svg",
      { width: 2 * half, height, viewBox: `${-half} 0 ${2 * half} ${height}` },
      make("marker", tip, make("path", { d: "M0,0 L7,3.5 L0,7 z" })),
      edges.map((edge) => edge.element),
    );
    const frames = regions.map(({ label, half, top, bottom }) =>
      make("div.frame", { style: box(-half, top, 2 * half, bottom - top) }, make("span", label)),
    );
    const style = { width: `${2 * half}px`, height: `${height}px` };
    const pane = byId("graph");
    fill(
      pane,
      make(
        "div.drawing",
        { style },
        lines,
        frames,
        vertices.map((x) => x.element),
      ),
    );
    pane.scrollLeft = half - pane.clientWidth / 2;
  },

  card(launch) {
    const all = nodesOf(launch.own);
    const isView = (node) => node.capsule.endsWith("/index"); // these are left out first
    const kept = all.toSorted((x, y) => isView(x) - isView(y)).slice(0, CARD.mostNodes - 1);
    const shown = all.length > CARD.mostNodes ? all.filter((node) => kept.includes(node)) : all;
    const nodes = shown.map((node) => [this.nodeRow(node, launch), [node.id]]);
    const rest = all.filter((node) => !shown.includes(node));
    if (rest.length || !all.length) {
      const text = rest.length ? `${rest.length} more nodes` : launch.computes;
      const title = rest.map((node) => node.op).join(" ") || launch.copy;
      nodes.push([make("div.node.quiet", { title }, text), rest.map((node) => node.id)]);
    }
    const time = launch.runs === 0 ? "not run" : data.call && duration(launch.seconds);
    const element = make(
      launch.runs === 0 ? "div.card.skipped" : "div.card",
      {
        onclick: () => chooseLaunch(launch.number, graph),
        ondblclick: () => go({ view: "launches", launch: launch.number }),
      },
      make(
        "div.title",
        { title: "A double click opens the launch" },
        make("span.quiet", launch.number),
        make("b.clipped", launch.name),
        make("span.quiet.push", launch.runs > 1 && `${launch.runs} × `, time),
      ),
      make("div.heat", { style: { width: `${(100 * launch.total) / data.longest || 0}%` } }),
      nodes.map(([row]) => row),
      this.innerEdges(shown),
    );
    const height = CARD.title + CARD.node * nodes.length + 5;
    return { element, launch, nodes, width: CARD.width, height };
  },

  nodeRow({ id, op, name, types, capsule }, launch) {
    const onclick = (event) => {
      event.stopPropagation();
      choose(`node:${id}`, graph, { launch: launch.number });
    };
    return make(
      "div.node",
      { onclick, title: [`node ${id}`, name, ...types, capsule].filter(Boolean).join("\n") },
      make("span.op.clipped", op),
      make("span.type.clipped.push", shortType(types[0] ?? "")),
    );
  },

  /** A dot for each node of a card, and a line or an arc to each of its readers there. */
  innerEdges(nodes) {
    const y = (row) => CARD.node * (row + 0.5);
    const arcs = nodes.flatMap(({ operands }, row) =>
      operands.map((operand) => {
        const maker = nodes.findIndex((node) => node.id === operand.node);
        const bend = 16 - Math.min(7 * (row - maker - 1), 18);
        const d = `M16,${y(maker)} C${bend},${y(maker)} ${bend},${y(row)} 16,${y(row)}`;
        return maker >= 0 && maker < row && make("path", { d });
      }),
    );
    const dots = nodes.map((_, row) => make("circle", { cx: 16, cy: y(row), r: 2.5 }));
    return make("svg", { width: 22, height: CARD.node * nodes.length }, arcs, dots);
  },

  port(port) {
    const type = shortType(port.type);
    const element = make(
      `div.port.${port.kind}`,
      { title: `${port.kind} ${port.name}\n${port.type}` },
      make("span.clipped", port.name),
      type && make("span.type.clipped", type),
    );
    const width = Math.min(7.5 * (port.name.length + type.length) + 30, CARD.width);
    return { element, port, width, height: 26 };
  },
};
