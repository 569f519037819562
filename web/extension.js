// Gives each node its panel and feeds it from the server.

import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { element } from "./elements.js";
import { Panel } from "./panel.js";
import { benchmark } from "./panels/benchmark.js";
import { calibration } from "./panels/calibration.js";
import { compare } from "./panels/compare.js";
import { report } from "./panels/report.js";
import { schedule } from "./panels/schedule.js";
import { steps } from "./panels/steps.js";
import { summary } from "./panels/summary.js";

const VIEWS = {
  Int8Attention: summary,
  Int8Benchmark: benchmark,
  Int8Calibrate: calibration,
  Int8Compare: compare,
  Int8LoadProfile: schedule,
  Int8Schedule: schedule,
  Int8StepTimer: steps,
  Int8TimingReport: report,
};

const panels = new WeakMap();
// Undo and a change of tab build the nodes anew. What they showed is kept here, never in the workflow.
const shown = new Map();
let currentPrompt = null;

const rootGraph = () => app.rootGraph ?? app.graph;
const keyOf = (node) => `${node.graph?.id}/${node.id}/${node.comfyClass}`;

// Inside subgraphs an id is a path, such as "8:2".
function findNode(id) {
  let node = { subgraph: rootGraph() };
  for (const part of String(id).split(":")) node = node?.subgraph?.getNodeById(part);
  return node;
}

function* allNodes(graph) {
  for (const node of graph.nodes) {
    yield node;
    if (node.subgraph) yield* allNodes(node.subgraph);
  }
}

function show(node, data) {
  shown.set(keyOf(node), data);
  const replayed = data.replayed || (data.prompt_id && currentPrompt && data.prompt_id !== currentPrompt);
  panels.get(node).show(data, replayed ? "Replayed" : "");
}

function labelIfOld(node) {
  const prompt = shown.get(keyOf(node))?.prompt_id;
  if (prompt && prompt !== currentPrompt) panels.get(node)?.label("Earlier run");
}

function after(node, method, listener) {
  const original = node[method];
  node[method] = function (...args) {
    const result = original?.apply(this, args);
    listener(...args);
    return result;
  };
}

app.registerExtension({
  name: "int8_attention.panels",

  init() {
    document.head.append(element("link", { rel: "stylesheet", href: new URL("panels.css", import.meta.url) }));
    api.addEventListener("execution_start", ({ detail }) => {
      currentPrompt = detail.prompt_id;
      for (const node of allNodes(rootGraph())) labelIfOld(node);
    });
    for (const view of new Set(Object.values(VIEWS))) {
      if (!view.event) continue;
      api.addEventListener(`int8_attention.${view.event}`, ({ detail }) => {
        const node = findNode(detail.node);
        if (VIEWS[node?.comfyClass] === view) show(node, detail);
      });
    }
  },

  nodeCreated(node) {
    const view = VIEWS[node.comfyClass];
    if (!view) return;
    panels.set(node, new Panel(node, view));
    after(node, "onExecuted", (output) => {
      if (output?.[view.output]) show(node, output[view.output].at(-1));
    });
    after(node, "onConfigure", () => {
      const data = shown.get(keyOf(node));
      if (!data) return;
      show(node, data);
      labelIfOld(node);
    });
  },
});
