// Charts laid out by CSS alone, so that they follow the node's size and stay sharp at any zoom.

import { element } from "./elements.js";
import { duration, short } from "./format.js";

// `yLabels` run from top to bottom and `xLabels` from left to right, evenly spread.
export function chart(description, yLabels, xLabels, ...marks) {
  const axis = (name, labels) => element("div", { class: name }, ...labels.map((text) => element("span", {}, text)));
  return element(
    "div",
    { class: "int8-chart", role: "img", "aria-label": description },
    axis("int8-y", yLabels),
    element("div", { class: "int8-plot" }, ...marks),
    axis("int8-x", xLabels),
  );
}

// A round number at or above `value`, whose half is round too.
export function axisTop(value) {
  const unit = 10 ** Math.floor(Math.log10(value));
  return unit * [1, 1.2, 1.6, 2, 3, 4, 5, 6, 8, 10].find((factor) => factor * unit >= value * 0.999999);
}

// One bar for each step and series. A series has `step_ms`, a `label` and the CSS class `kind`.
export function stepChart(series, plannedSteps = 1) {
  const steps = Math.max(plannedSteps, ...series.map((run) => run.step_ms.length));
  // A long warm-up would flatten every other bar, so it is cut off at the top.
  const steady = series.flatMap(({ step_ms }) => (step_ms.length > 1 ? step_ms.slice(1) : step_ms));
  const top = axisTop(1.1 * Math.max(0.1, ...steady));

  function bar({ step_ms, label, kind }, step) {
    const ms = step_ms[step];
    if (ms === undefined) return element("i");
    return element("i", {
      class: `int8-bar ${kind} ${step ? "" : "int8-warmup"}`,
      style: `height: ${Math.min(100, (100 * ms) / top)}%`,
      title: `${label ? `${label}, step` : "Step"} ${step + 1}${step ? "" : " (warm-up)"}: ${duration(ms)}`,
    });
  }

  const columns = Array.from({ length: steps }, (_, step) =>
    element("div", { class: "int8-step" }, ...series.map((run) => bar(run, step))),
  );
  const tick = (ms) => (top >= 2000 ? `${short(ms / 1000)} s` : `${short(ms)} ms`);
  const yLabels = steady.length ? [tick(top), tick(top / 2), "0"] : [];
  return chart("Time of each step", yLabels, ["warm-up", `step ${steps}`], ...columns);
}
