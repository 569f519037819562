import { stepChart } from "../chart.js";
import { figures } from "../elements.js";
import { count, duration, percent, short } from "../format.js";

function heading({ status, step_ms, planned_steps, statistics }, running) {
  if (status === "stopped") return { title: "Stopped before the end", tone: "int8-warning" };
  if (status === "running" && !running) return { title: "The run's end was not seen", tone: "int8-warning" };
  if (status === "running") {
    // Some samplers choose their own steps.
    const hasTotal = planned_steps && planned_steps >= step_ms.length;
    return {
      title: `Sampling: ${hasTotal ? `${step_ms.length} of ${planned_steps} steps` : count(step_ms.length, "step")}`,
    };
  }
  return { title: statistics ? `${duration(statistics.median_ms)} per step` : "No steps ran" };
}

export const steps = {
  event: "steps",
  width: 340,
  height: 190,
  hint: "While sampling, this charts the time of each step.",

  render(data, { running }) {
    const { statistics, attention } = data;
    const pairs = statistics && [
      ["Speed", `${short(statistics.steps_per_second)} it/s`],
      ["P95", duration(statistics.p95_ms)],
      ["Warm-up", duration(statistics.warmup_ms)],
      ["Attention", attention ? percent(attention.share) : "-"],
    ];
    const chart = stepChart([{ step_ms: data.step_ms, kind: "int8-measured" }], data.planned_steps ?? 1);
    return { ...heading(data, running), body: [chart, pairs && figures(pairs)] };
  },
};
