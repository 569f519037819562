// The sidebar's tab: the switch, and the latest run's summaries, whichever node made them.

import { api } from "../../../scripts/api.js";
import { app } from "../../../scripts/app.js";
import { caption, element, note } from "../elements.js";
import { summary } from "../panels/summary.js";
import { addToWorkflow, COMMAND_LABEL } from "./command.js";
import { Runs, silentSamplers } from "./runs.js";
import { changes, ENABLED, LABEL, nodeInputs, setting } from "./settings.js";

const STORAGE_KEY = "int8_attention.sidebar.1";
const SWITCH_NODE = "int8_switch_";
const OTHER_USER = 'ComfyUI does not tell the switch who queued a prompt, so only the user "default" can set it.';

const runs = new Runs(JSON.parse(sessionStorage.getItem(STORAGE_KEY)) ?? {});
const checkbox = element("input", { type: "checkbox" });
const choices = element("p", { class: "int8-caption" });
const results = element("div", { class: "int8-results" });

const named = (ids) => `${ids.length > 1 ? "samplers" : "sampler"} ${ids.map((id) => `#${id}`).join(", ")}`;
const isOtherUser = () => Boolean(api.user) && api.user !== "default";

function card(data, run) {
  const earlier = run !== runs.latest;
  const running = !earlier && run.status === "running";
  const { title, tone, body } = summary.render(data, { running, results: [] });
  const label = earlier ? "Earlier run" : running ? "Running" : run.status === "stopped" ? "Partial" : "";
  const maker = data.node.startsWith(SWITCH_NODE) ? "The switch" : `Node #${data.node}`;
  const samplers = data.samplers.map(({ node }) => node);
  const heading = element(
    "header",
    { class: earlier ? "" : (tone ?? "") },
    element("strong", {}, title),
    element("span", { class: "int8-badge" }, label),
  );
  const origin = caption(samplers.length ? `${maker}, for ${named(samplers)}.` : `${maker}.`);
  const content = element("div", { class: "int8-content" }, heading, origin, ...body.filter(Boolean));
  return element("section", { class: "int8-panel" }, content);
}

function remarks(run) {
  const { cached, unheard } = silentSamplers(run);
  const done = run.status === "done";
  const quiet = !run.summaries.length && !run.switch?.served.length;
  return [
    ...(run.switch?.warnings ?? []).map(note),
    ...(run.switch?.notes ?? []).map(caption),
    cached && caption(`ComfyUI reused its cached result for ${named(cached)}. Change the seed to sample again.`),
    unheard && done && note(`No summary from ${named(unheard)}: not needed, denoise 0, or sampling outside ComfyUI's own code.`),
    quiet && done && caption("The latest run sampled nothing with INT8 Attention, or came from ComfyUI's cache."),
    run.status === "running" && !run.summaries.length && caption("Running."),
    run.status === "unseen" && caption("The latest run was queued elsewhere. If it used INT8 Attention, see the log."),
    run.status === "stopped" && note("The latest run stopped before its end."),
  ];
}

function draw() {
  const { latest, sampled } = runs;
  const parts = [
    ...(latest ? remarks(latest) : []),
    ...(sampled?.summaries.map((data) => card(data, sampled)) ?? []),
    !latest && !sampled && caption(summary.hint),
  ];
  results.replaceChildren(...parts.filter(Boolean));
}

function drawSwitch() {
  const { precision, sparsity } = nodeInputs();
  checkbox.checked = setting(ENABLED);
  choices.textContent = `Precision ${precision}, sparsity ${sparsity}. Change them in Settings, under INT8 Attention.`;
}

function build() {
  checkbox.addEventListener("change", () => app.extensionManager.setting.set(ENABLED, checkbox.checked));
  const add = element("button", { type: "button" }, COMMAND_LABEL);
  add.addEventListener("click", addToWorkflow);
  return element(
    "div",
    { class: "int8-sidebar" },
    element("h3", {}, "INT8 Attention"),
    element("label", {}, checkbox, LABEL),
    isOtherUser() ? note(OTHER_USER) : choices,
    add,
    element("h4", {}, "Latest run"),
    results,
  );
}

const warn = (detail) => app.extensionManager.toast.add({ severity: "warn", summary: "INT8 Attention", detail, life: 10000 });

async function queueEmptied() {
  runs.queueEmptied();
  const { latest } = runs;
  if (!latest) return;
  const [id] = Object.keys(await (await api.fetchApi("/history?max_items=1")).json());
  if (runs.latest === latest) runs.lastWas(id);
  draw();
}

const listeners = {
  "int8_attention.switch"(message) {
    runs.queued(message);
    if (message.warnings.length) warn(message.warnings.join(" "));
  },
  "int8_attention.summary": (data) => runs.summarized(data),
  execution_start: ({ prompt_id }) => runs.started(prompt_id),
  execution_cached: ({ prompt_id, nodes }) => (runs.started(prompt_id).cached = nodes),
  execution_success: ({ prompt_id }) => runs.ended(prompt_id, "done"),
  execution_interrupted: ({ prompt_id }) => runs.ended(prompt_id, "stopped"),
  execution_error: ({ prompt_id }) => runs.ended(prompt_id, "stopped"),
  status: (status) => (status ? status.exec_info?.queue_remaining || queueEmptied() : runs.queueEmptied()),
};

app.registerExtension({
  name: "int8_attention.sidebar",

  setup() {
    document.head.append(element("link", { rel: "stylesheet", href: new URL("sidebar.css", import.meta.url) }));
    for (const [name, listener] of Object.entries(listeners)) {
      api.addEventListener(name, ({ detail }) => {
        listener(detail);
        draw();
      });
    }
    changes.addEventListener("change", () => {
      queueMicrotask(drawSwitch); // some front ends tell of a change before they have made it
      if (isOtherUser()) warn(OTHER_USER);
    });
    window.addEventListener("pagehide", () => sessionStorage.setItem(STORAGE_KEY, JSON.stringify(runs)));
    const tab = build();
    drawSwitch();
    draw();
    app.extensionManager.registerSidebarTab({
      id: "int8-attention",
      icon: "pi pi-bolt",
      title: "INT8 Attention",
      label: "INT8",
      tooltip: "INT8 Attention",
      type: "custom",
      render: (container) => container.replaceChildren(tab),
    });
  },
});
