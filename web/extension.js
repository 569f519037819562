// Gives each node its panel, and keeps the panels of the shown workflow equal to the ledger.

import { app } from "../../scripts/app.js";
import { element } from "./elements.js";
import { Panel } from "./panel.js";
import { benchmark } from "./panels/benchmark.js";
import { calibration } from "./panels/calibration.js";
import { compare } from "./panels/compare.js";
import { report } from "./panels/report.js";
import { saved } from "./panels/saved.js";
import { schedule } from "./panels/schedule.js";
import { steps } from "./panels/steps.js";
import { summary } from "./panels/summary.js";
import { watch } from "./panels/watch.js";
import { ledger, listen, rootGraph, shownWorkflow } from "./session.js";

const VIEWS = {
  Int8Attention: summary,
  Int8Benchmark: benchmark,
  Int8Calibrate: calibration,
  Int8CalibrateModel: watch,
  Int8CalibrationResult: calibration,
  Int8Compare: compare,
  Int8LoadProfile: schedule,
  Int8SaveProfile: saved,
  Int8Schedule: schedule,
  Int8StepTimer: steps,
  Int8TimingReport: report,
  Int8WanVideoWrapper: summary,
};
// No event for a change of tab, an undo or entering a subgraph is common to all front ends, so the page is looked at.
const REFRESH_MS = 150;

const panels = new WeakMap();

// Each node with a panel, and its ids in a prompt. Inside subgraphs an id is a path, such as "8:2".
function idsByNode(graph, path = "", found = new Map()) {
  for (const node of graph.nodes) {
    if (panels.has(node)) found.set(node, [...(found.get(node) ?? []), `${path}${node.id}`]);
    if (node.subgraph) idsByNode(node.subgraph, `${path}${node.id}:`, found);
  }
  return found;
}

const inputsOf = ({ widgets, inputs }) =>
  JSON.stringify([widgets.map((widget) => widget.value), inputs.map((input) => input.link)]);

function refresh() {
  const workflow = shownWorkflow();
  for (const [node, ids] of idsByNode(rootGraph())) {
    panels.get(node).show(ledger.view(workflow, ids, node.comfyClass, () => inputsOf(node)));
    if (node.graph === app.canvas.graph) panels.get(node).takeOver(node.id);
  }
}

app.registerExtension({
  name: "int8_attention.panels",

  init() {
    document.head.append(element("link", { rel: "stylesheet", href: new URL("panels.css", import.meta.url) }));
  },

  setup() {
    listen(Object.values(VIEWS), refresh);
    setInterval(refresh, REFRESH_MS);
  },

  nodeCreated(node) {
    const view = VIEWS[node.comfyClass];
    if (!view) return;
    panels.set(node, new Panel(node, view));
    if (app.configuringGraph) return; // undo and a change of tab build the same nodes anew
    const { onAdded } = node;
    node.onAdded = function (...parameters) {
      ledger.added(shownWorkflow(), idsByNode(rootGraph()).get(node) ?? []);
      return onAdded?.apply(this, parameters);
    };
  },
});
