import { axisTop, chart } from "../chart.js";
import { caption, element, note } from "../elements.js";
import { short } from "../format.js";

const WHY = "The INT8 Attention node says why.";

// What the INT8 Attention nodes that this one feeds did with its scales, if that is not all that the curve shows.
function shortfall(scales, downstream) {
  const summaries = downstream.filter(({ data }) => data.status === "done" && data.int8);
  if (!summaries.length || scales.every((scale) => scale === 1)) return null;
  const fates = new Set(summaries.flatMap(({ data }) => data.int8.map((row) => row.scale)));
  if (!fates.has("applied")) return `No call used a scale other than 1. ${WHY}`;
  return fates.has("overridden") ? `Only some calls used these scales. ${WHY}` : null;
}

export const schedule = {
  output: "int8_schedule",
  width: 340,
  height: 150,
  hint: "After a run, this shows the scale at each noise level.",

  render({ kind, scales, text }, { downstream }) {
    const warning = shortfall(scales, downstream);
    const top = axisTop(Math.max(1, ...scales) * 1.1);
    // Each scale holds for an equal stretch of the denoising, so the curve is a staircase.
    const stairs = scales.map((scale, index) => `V${1 - scale / top}H${(index + 1) / scales.length}`).join("");
    const curve = element(
      "svg",
      { viewBox: "0 0 1 1", preserveAspectRatio: "none" },
      element("path", { class: "int8-area", d: `M0 1${stairs}V1Z` }),
      element("path", { class: "int8-unit", d: `M0 ${1 - 1 / top}H1` }),
      element("path", { class: "int8-curve", d: `M0 ${1 - scales[0] / top}${stairs}` }),
    );
    return {
      title: kind === "profile" ? "Lowest scale of any block" : "Scale of K's range",
      tone: warning ? "int8-warning" : "",
      body: [
        warning && note(warning),
        chart("Scale by noise level", [short(top), short(top / 2), "0"], ["noise", "image"], curve),
        caption(text),
      ],
    };
  },
};
