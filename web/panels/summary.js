import { caption, element, note, table } from "../elements.js";
import { count, percent } from "../format.js";

// The groups come one for each shape; this adds up those with the same name.
function totals(groups, name) {
  const calls = new Map();
  for (const group of groups) calls.set(name(group), (calls.get(name(group)) ?? 0) + group.calls);
  return [...calls].map(([label, total]) => [label, total.toLocaleString("en")]);
}

export const summary = {
  event: "summary",
  cumulative: true,
  width: 340,
  height: 112,
  hint: "After sampling, this shows which attention calls ran in INT8.",

  render(data) {
    const all = data.int8_calls + data.declined_calls;
    const share = element("i", { style: `width: ${all ? (100 * data.int8_calls) / all : 0}%` });
    const rows = [
      ...totals(data.int8, (group) => `INT8 ${group.precision}, on ${data.kernels.join(" and ")}`),
      ...totals(data.declined, (group) => `Declined: ${group.reason}`),
    ];
    return {
      title: `${data.int8_calls.toLocaleString("en")} of ${count(all, "call")} in INT8`,
      tone: `int8-${data.level}`,
      body: [
        element("div", { class: "int8-meter" }, share),
        rows.length ? table({ rows }) : note(data.text),
        ...data.notes.map(note),
        data.worst_error !== null &&
          caption(`Largest error that the guard let pass: ${percent(data.worst_error)}`),
      ],
    };
  },
};
