import { caption, note } from "../elements.js";
import { count, short } from "../format.js";

export const watch = {
  event: "watch",
  width: 340,
  height: 96,
  hint: "While sampling, this counts the noise levels that were measured.",

  render({ sigmas, problem }) {
    if (problem) return { title: "Nothing measured", tone: "int8-warning", body: [note(problem)] };
    const range = `From sigma ${short(sigmas[0])} to ${short(sigmas.at(-1))}. INT8 Calibration Result shows the errors.`;
    return { title: `${count(sigmas.length, "noise level")} measured`, body: [caption(range)] };
  },
};
