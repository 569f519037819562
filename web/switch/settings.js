// The switch in ComfyUI's Settings. ComfyUI stores it on the server, where nodes/switch/handler.py reads it.

import { app } from "../../../scripts/app.js";

export const ENABLED = "Int8Attention.Switch.Enabled";
export const LABEL = "Use INT8 Attention in every workflow";
const PRECISION = "Int8Attention.Switch.Precision";
const SPARSITY = "Int8Attention.Switch.Sparsity";
const ENGINE = "Int8Attention.Switch.Engine";

export const changes = new EventTarget();
export const setting = (id) => app.extensionManager.setting.get(id);
export const nodeInputs = () => ({
  precision: setting(PRECISION),
  sparsity: setting(SPARSITY),
  engine: setting(ENGINE),
});

// A prompt's nodes, with inputs that differ wherever the switch would make ComfyUI's cache keys differ.
export function withSwitch(nodes) {
  if (!setting(ENABLED)) return nodes;
  const marked = (node) => ({ ...node, inputs: { ...node.inputs, int8_switch: nodeInputs() } });
  return Object.fromEntries(Object.entries(nodes).map(([id, node]) => [id, marked(node)]));
}

const settings = [
  {
    id: ENABLED,
    name: LABEL,
    type: "boolean",
    defaultValue: false,
    tooltip:
      "Every sampler runs as if its model had passed through the INT8 Attention node. Workflows are not changed, " +
      "and their own INT8 Attention nodes win. The sidebar's INT8 tab shows what ran.",
  },
  {
    id: PRECISION,
    name: "Precision",
    type: "combo",
    options: ["fast", "accurate"],
    defaultValue: "fast",
    tooltip: '"accurate" has less error than "fast", at less speed.',
  },
  {
    id: SPARSITY,
    name: "Sparsity",
    type: "combo",
    options: ["off", "balanced", "aggressive"],
    defaultValue: "off",
    tooltip: "For video: skips the parts of attention that matter least, wherever that is faster.",
  },
  { id: ENGINE, name: "Engine", type: "hidden", defaultValue: "auto" },
];

app.registerExtension({
  name: "int8_attention.settings",
  settings: settings.map((each, index) => ({
    ...each,
    category: ["INT8 Attention", "Every workflow", each.id],
    sortOrder: -index,
    onChange: () => changes.dispatchEvent(new Event("change")),
  })),
});
