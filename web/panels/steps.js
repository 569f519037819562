import { stepChart } from "../chart.js";
import { figures } from "../elements.js";
import { duration, percent, short } from "../format.js";

function heading({ status, step_ms, planned_steps, statistics }) {
  if (status === "running") return { title: `Sampling: ${step_ms.length} of ${planned_steps} steps` };
  if (status === "stopped") return { title: "Stopped before the end", tone: "int8-warning" };
  return { title: statistics ? `${duration(statistics.median_ms)} per step` : "No steps ran" };
}

export const steps = {
  event: "steps",
  width: 340,
  height: 170,
  hint: "While sampling, this charts the time of each step.",

  render(data) {
    const { statistics, attention } = data;
    const pairs = statistics && [
      ["Speed", `${short(statistics.steps_per_second)} it/s`],
      ["P95", duration(statistics.p95_ms)],
      ["Warm-up", duration(statistics.warmup_ms)],
      ["Attention", attention ? percent(attention.share) : "-"],
    ];
    const chart = stepChart([{ step_ms: data.step_ms, kind: "int8-measured" }], data.planned_steps);
    return { ...heading(data), body: [chart, pairs && figures(pairs)] };
  },
};
