import { caption, note } from "../elements.js";
import { count, short } from "../format.js";

export const watch = {
  event: "watch",
  cumulative: true,
  width: 340,
  height: 96,
  hint: "While sampling, this counts the noise levels that were measured.",

  render(_, { results }) {
    const sigmas = [...new Set(results.flatMap(({ data }) => data.sigmas))].sort((a, b) => b - a);
    const problems = results
      .filter(({ data }) => data.problem)
      .map(({ source, data }) => note(results.length > 1 ? `Sampler #${source}: ${data.problem}` : data.problem));
    if (!sigmas.length) return { title: "Nothing measured", tone: "int8-warning", body: problems };
    const by = results.length > 1 ? `, in ${results.length} samplers` : "";
    const range = `From sigma ${short(sigmas[0])} to ${short(sigmas.at(-1))}${by}.`;
    return {
      title: `${count(sigmas.length, "noise level")} measured`,
      tone: problems.length ? "int8-warning" : "",
      body: [...problems, caption(`${range} INT8 Calibration Result shows the errors.`)],
    };
  },
};
