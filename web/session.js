// Feeds the ledger from the server's events, says which workflow a prompt belongs to, and outlasts a reload.

import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { Ledger } from "./ledger.js";
import { withSwitch } from "./switch/settings.js";

const STORAGE_KEY = "int8_attention.results.1";

const left = JSON.parse(sessionStorage.getItem(STORAGE_KEY)) ?? { tabs: {}, prompts: [] };
sessionStorage.removeItem(STORAGE_KEY);
export const ledger = new Ledger(left.prompts);

// By a tab's undo history, which ends when the tab is closed, as its unsaved edits do.
const tabNames = new WeakMap();
const tabs = () => app.extensionManager.workflow;
const newName = () => Math.random().toString(36).slice(2);
const namedTabs = () => tabs().openWorkflows.filter((tab) => tabNames.has(tab.changeTracker));

// Copies of a file share a graph id, and a tab can be loaded with another graph, so it takes both to name a workflow.
function nameOf(tab, graphId) {
  if (!tab?.changeTracker) return graphId;
  if (!tabNames.has(tab.changeTracker)) {
    tabNames.set(tab.changeTracker, left.tabs[tab.path] ?? newName());
    delete left.tabs[tab.path];
  }
  return `${tabNames.get(tab.changeTracker)}/${graphId}`;
}

// A file or a template that is opened again takes the tab that has its name, and is a new workflow there.
function watchImports() {
  const loadGraphData = app.loadGraphData;
  app.loadGraphData = async function (...parameters) {
    const taken = typeof parameters[3] === "string" ? namedTabs() : []; // undo and a change of tab pass the tab itself
    const result = await loadGraphData.apply(this, parameters);
    if (taken.includes(tabs().activeWorkflow)) tabNames.delete(tabs().activeWorkflow.changeTracker);
    return result;
  };
}

export const rootGraph = () => app.rootGraph ?? app.graph;
export const shownWorkflow = () => nameOf(tabs().activeWorkflow, rootGraph().id);

// The messages of our own validation, by node. ComfyUI puts the input's name before each.
function refusals(response) {
  const messages = Object.entries(response?.node_errors ?? {}).map(([node, { errors }]) => {
    const refusal = errors.find(({ type }) => type === "custom_validation_failed");
    return [node, refusal?.details.replace(/^(\w+) - (\1: )?/, "$1: ")];
  });
  return Object.fromEntries(messages);
}

function watchQueue(changed) {
  const queuePrompt = api.queuePrompt;
  api.queuePrompt = async function (number, prompt, ...rest) {
    // A batch goes on being queued after a change of tab.
    const { activeWorkflow, openWorkflows } = tabs();
    const graphId = prompt.workflow?.id;
    const tab = [activeWorkflow, ...openWorkflows].find((each) => each?.activeState?.id === graphId) ?? activeWorkflow;
    const workflow = nameOf(tab, graphId);
    const nodes = withSwitch(prompt.output);
    try {
      const response = await queuePrompt.call(this, number, prompt, ...rest);
      if (response?.prompt_id) ledger.queued(response.prompt_id, workflow, nodes, refusals(response));
      return response;
    } catch (error) {
      const id = newName();
      ledger.queued(id, workflow, nodes, refusals(error?.response));
      ledger.ended(id, "stopped");
      throw error;
    } finally {
      changed();
    }
  };
}

function saveForReload() {
  const named = namedTabs().map((tab) => [tab.path, tabNames.get(tab.changeTracker)]);
  const names = { ...left.tabs, ...Object.fromEntries(named) };
  // The storage is small, and results make up nearly all of it: the oldest go until the rest fit.
  for (let count = ledger.prompts.length; count; count >>= 1) {
    try {
      return sessionStorage.setItem(
        STORAGE_KEY,
        JSON.stringify({ tabs: names, prompts: ledger.prompts.slice(-count) }),
      );
    } catch {}
  }
}

// A run goes on through a reload, and its end may have come while no page was listening.
async function stopWhatEndedMeanwhile() {
  const before = ledger.running();
  if (!before.length) return;
  const now = JSON.stringify((await api.getQueue()).Running); // its form differs between front ends
  for (const { id, status } of before) if (status === "running" && !now.includes(id)) ledger.ended(id, "stopped");
}

// `changed` is called whenever the ledger has something new.
export function listen(views, changed) {
  const listeners = {
    execution_start: ({ prompt_id }) => ledger.started(prompt_id),
    execution_cached: ({ prompt_id, nodes }) => ledger.cached(prompt_id, nodes),
    executing: (node) => ledger.executing(node),
    execution_success: ({ prompt_id }) => ledger.ended(prompt_id, "done"),
    execution_interrupted: ({ prompt_id }) => ledger.interrupted(prompt_id),
    execution_error: (error) => ledger.ended(error.prompt_id, "stopped", { [error.node_id]: error.exception_message }),
    // Without a queue, or a server, nothing is running, even if its last event never came.
    status: (status) => status?.exec_info?.queue_remaining || ledger.stopAll(),
    executed({ prompt_id, node, display_node, output }) {
      const data = views.map((view) => output?.[view.output]?.at(-1)).find(Boolean);
      if (data) ledger.output(prompt_id, display_node ?? node, data);
    },
  };
  for (const { event } of views.filter((view) => view.event)) {
    listeners[`int8_attention.${event}`] = (data) => ledger.live(data.prompt_id, data.node, data);
  }
  for (const [name, listener] of Object.entries(listeners)) {
    api.addEventListener(name, ({ detail }) => {
      listener(detail);
      changed();
    });
  }
  watchQueue(changed);
  watchImports();
  stopWhatEndedMeanwhile();
  window.addEventListener("pagehide", saveForReload);
}
