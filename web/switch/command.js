// The menu command that wires real INT8 Attention nodes into the shown workflow.

import { app } from "../../../scripts/app.js";
import { nodeInputs } from "./settings.js";

export const COMMAND_LABEL = "Add INT8 Attention to this workflow";
const COMMAND = "Int8Attention.AddToWorkflow";
const NODE_FOR = { MODEL: "Int8Attention", WANVIDEOMODEL: "Int8WanVideoWrapper" };
const DECIDING = [...Object.values(NODE_FOR), "Int8Calibrate", "Int8CalibrateModel", "Int8Compare"];
const GAP = 40; // also clears a node's title, which stands above its position

const tell = (severity, detail) =>
  app.extensionManager.toast.add({ severity, summary: "INT8 Attention", detail, life: 8000 });

// A subgraph that is used twice is one graph.
function graphsFrom(graph, found = new Set()) {
  found.add(graph);
  for (const { subgraph } of graph.nodes) if (subgraph) graphsFrom(subgraph, found);
  return found;
}

const decides = (node) =>
  DECIDING.includes(node.type) ||
  (node.type === "Int8TimingReport" && node.inputs.some(({ name, link }) => name.startsWith("baseline") && link != null));

// A sampler, or a guider or pipe on the way to one. nodes/switch/graph.py asks the same of a prompt.
function usesModel(node) {
  const gives = (pattern) => node.outputs.some(({ type }) => pattern.test(type));
  if (!node.comfyClass || node.subgraph || /^(Int8|AddNoise)|Train/.test(node.type)) return false;
  if (gives(/^GUIDER$|^SAMPLER_ARGS$|PIPE|TUPLE/)) return true;
  const samples = node.type.includes("Sampler") || node.widgets?.some(({ name }) => name === "steps");
  return gives(/^(LATENT|IMAGE|AUDIO|VIDEO)$/) && (samples || !gives(/^MODEL$/));
}

// The inputs that get a node, grouped by the output that they share.
function inputsBySource(graph) {
  const inputs = graph.nodes.filter(usesModel).flatMap((node) =>
    node.inputs
      .map(({ name, type }, slot) => ({ node, slot, name, type, link: node.getInputLink(slot) }))
      .filter(({ name, type, link }) => link && type in NODE_FOR && name !== "model_negative"),
  );
  return Map.groupBy(inputs, ({ link }) => `${link.origin_id}/${link.origin_slot}`).values();
}

// The free place nearest to the left of `beside`. A free place, if any is near, touches the edges of other nodes.
function freePlace(graph, [width, height], beside) {
  const ends = [graph.inputNode, graph.outputNode].filter(Boolean);
  const boxes = [...graph.nodes, ...ends].map(({ pos, size }) => [pos[0], pos[1], pos[0] + size[0], pos[1] + size[1]]);
  const wish = [beside.pos[0] - width - GAP, beside.pos[1]];
  const xs = [wish[0], ...boxes.flatMap(([left, , right]) => [left - width - GAP, right + GAP])];
  const ys = [wish[1], ...boxes.flatMap(([, top, , bottom]) => [top - height - 2 * GAP, bottom + 2 * GAP])];
  const away = ([x, y]) => Math.hypot(x - wish[0], y - wish[1]);
  const isFree = ([x, y]) =>
    boxes.every(([left, top, right, bottom]) => x >= right || x + width <= left || y - GAP >= bottom || y + height <= top - GAP);
  return xs.flatMap((x) => ys.map((y) => [x, y])).sort((a, b) => away(a) - away(b)).find(isFree);
}

function splice(graph, inputs) {
  const [{ node: first, type, link }] = inputs;
  const added = LiteGraph.createNode(NODE_FOR[type]);
  added.pos = freePlace(graph, added.size, first);
  graph.add(added);
  for (const [name, value] of Object.entries(nodeInputs())) added.widgets.find((widget) => widget.name === name).value = value;
  const { outputNode, subgraphInput } = link.resolve(graph);
  if (subgraphInput) subgraphInput.connect(added.inputs[0], added);
  else outputNode.connect(link.origin_slot, added, 0);
  for (const { node, slot } of inputs) added.connect(0, node, slot);
  return added;
}

export function addToWorkflow() {
  const graphs = [...graphsFrom(app.rootGraph ?? app.graph)];
  const own = graphs.flatMap((graph) => graph.nodes).find(decides);
  if (own) return tell("info", `Nothing was added: this workflow has "${own.title}", and so decides for itself.`);
  const places = graphs.flatMap((graph) => [...inputsBySource(graph)].map((inputs) => [graph, inputs]));
  if (!places.length) return tell("warn", "Nothing was added: no sampler here gets its model over a MODEL link.");

  app.canvas.emitBeforeChange(); // one step to undo
  try {
    const added = places.map(([graph, inputs]) => splice(graph, inputs));
    const inside = new Set(added.filter(({ graph }) => graph !== graphs[0]).map(({ graph }) => `"${graph.name}"`));
    const where = inside.size ? ` Look inside ${[...inside].join(", ")}.` : "";
    tell("success", `Added ${added.length} ${added.length > 1 ? "nodes" : "node"}.${where}`);
    app.canvas.selectItems(added.filter(({ graph }) => graph === app.canvas.graph));
  } finally {
    app.canvas.emitAfterChange();
    app.canvas.setDirty(true, true);
  }
}

app.registerExtension({
  name: "int8_attention.command",
  commands: [{ id: COMMAND, label: COMMAND_LABEL, icon: "pi pi-bolt", function: addToWorkflow }],
  menuCommands: [{ path: ["Edit"], commands: [COMMAND] }],
});
