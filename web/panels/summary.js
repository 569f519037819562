import { caption, element, figures, note, table } from "../elements.js";
import { count, percent } from "../format.js";

const whole = (share) =>
  share > 0 && share < 0.005 ? "<1%" : share < 1 && share >= 0.995 ? ">99%" : `${Math.round(100 * share)}%`;

// The groups come one for each shape; this adds up those with the same name.
function totals(groups, name, known) {
  return Object.entries(Object.groupBy(groups, name)).map(([label, same]) => {
    const sum = (key) => same.reduce((total, group) => total + group[key], 0);
    return [label, known ? whole(sum("share")) : "?", sum("calls").toLocaleString("en")];
  });
}

function measured({ error, worst_error, gain, density, sparse_error }) {
  const pairs = { Error: error, Worst: worst_error, "Gain (bias)": gain, Density: density, "Sparse error": sparse_error };
  const known = Object.entries(pairs).filter(([, value]) => value != null);
  return known.length > 0 && figures(known.map(([name, value]) => [name, percent(value, 2)]));
}

export const summary = {
  event: "summary",
  cumulative: true,
  width: 380,
  height: 190,
  hint: "After sampling, this shows how much of attention ran in INT8, and with what error.",

  render(data, { running, results }) {
    const notes = data.notes.map((text, index) => (index < data.warnings ? note : caption)(text));
    const tone = `int8-${data.level}`;
    if (data.status === "replaced") return { title: "Replaced by a later node", tone, body: notes };
    if (data.status === "starting") return { title: running ? "Sampling" : "No result", body: notes };

    const all = data.int8_calls + data.declined_calls;
    // Without every call's size there is no share of the work, only one of the calls.
    const known = data.share_is_known !== false;
    const headline = known
      ? `${whole(data.int8_share)} of attention's work in INT8`
      : `${data.int8_calls.toLocaleString("en")} of ${count(all, "attention call")} in INT8`;
    const rows = [
      ...totals(
        data.int8,
        ({ sparse, precision, detour }) =>
          `INT8 ${sparse ? "sparse " : ""}${precision}, on ${data.kernels.join(" and ")}${detour ? `: ${detour}` : ""}`,
        known,
      ),
      ...totals(data.declined, (group) => `${group.shape ? "On " : ""}${group.backend}: ${group.reason}`, known),
    ];
    const samplers = data.samplers.map((each) => `#${each.node}${known ? ` (${whole(each.int8_share)})` : ""}`);
    const covered = new Set(data.samplers.map((each) => each.node));
    const left = results
      .filter((result) => result.replayed && !covered.has(result.source))
      .map((result) => `#${result.source}`);
    return {
      title: data.int8_calls ? headline : "Nothing ran in INT8",
      tone,
      // The table comes last, since it is the longest and may reach below the edge.
      body: [
        ...notes.slice(0, data.warnings),
        all
          ? known && element("div", { class: "int8-meter" }, element("i", { style: `width: ${100 * data.int8_share}%` }))
          : note(data.text),
        measured(data),
        samplers.length > 1 && caption(`Samplers ${samplers.join(", ")}.`),
        left.length > 0 && caption(`Not counted, since it came from ComfyUI's cache: sampler ${left.join(", ")}.`),
        ...notes.slice(data.warnings),
        all > 0 &&
          table({
            columns: [`${data.int8_calls.toLocaleString("en")} of ${count(all, "call")} in INT8`, "Work", "Calls"],
            rows,
          }),
      ],
    };
  },
};
