import { axisTop, chart } from "../chart.js";
import { caption, element } from "../elements.js";
import { short } from "../format.js";

export const schedule = {
  output: "int8_schedule",
  width: 340,
  height: 150,
  hint: "After a run, this shows the scale at each noise level.",

  render({ kind, scales, text }) {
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
      body: [
        chart("Scale by noise level", [short(top), short(top / 2), "0"], ["noise", "image"], curve),
        caption(text),
      ],
    };
  },
};
