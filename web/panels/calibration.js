import { chart } from "../chart.js";
import { caption, copyButtons, element, legend, note } from "../elements.js";
import { percent, short } from "../format.js";

// The colour says which precision meets the budget, and its strength how large the error of "fast" is.
function cell(data, row, block, [low, high]) {
  const [error, gain, precision, scale] = [data.errors, data.gains, data.precisions, data.scales].map(
    (grid) => grid[row][block],
  );
  const measured = error === null ? "no error figure" : `error ${percent(error)}, gain ${percent(gain ?? 0)}`;
  return element("i", {
    class: error === null && precision === "fast" ? "" : `int8-${precision}`,
    style: `opacity: ${error === null ? 1 : 0.3 + (0.7 * (error - low)) / (high - low || 1)}`,
    title: `Block ${block}, sigma ${short(data.sigmas[row])}: ${measured}, ${precision}, scale ${short(scale)}`,
  });
}

export const calibration = {
  event: "calibration",
  output: "int8_calibration",
  width: 400,
  height: 240,
  hint: "After calibrating, this maps the attention error by block and noise level.",

  render(data) {
    if (data.problem) return { title: "No profile", tone: "int8-warning", body: [note(data.problem)] };
    const known = data.errors.flat().filter((error) => error !== null);
    const range = [Math.min, Math.max].map((pick) => known.reduce((a, b) => pick(a, b), known[0] ?? 0));
    const cells = data.errors.flatMap((errors, row) => errors.map((_, block) => cell(data, row, block, range)));
    const map = element("div", { class: "int8-map", style: `--blocks: ${data.blocks}` }, ...cells);
    const levels = data.sigmas.length ? [data.sigmas[0], data.sigmas.at(-1)].map((sigma) => `σ ${short(sigma)}`) : [];
    const blocks = ["block 0", `block ${data.blocks - 1}`];
    return {
      title: known.length
        ? `Error from ${percent(range[0])} (faint) to ${percent(range[1])} (strong)`
        : "No error figures",
      tone: data.warning ? "int8-warning" : "",
      body: [
        data.warning && note(data.warning),
        cells.length > 0 && chart("Error by block and noise level", levels, blocks, map),
        legend(["fast", "accurate", "stock"].map((precision) => [precision, `int8-${precision}`])),
        caption(data.text),
        data.profile && copyButtons({ "Copy profile": data.profile }),
      ],
    };
  },
};
