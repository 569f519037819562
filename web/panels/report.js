import { stepChart } from "../chart.js";
import { caption, copyButtons, element, legend, note, table } from "../elements.js";

function verdict(lines) {
  const cells = lines.flatMap(([label, text]) => [element("dt", {}, label), element("dd", {}, text)]);
  return element("dl", { class: "int8-verdict" }, ...cells);
}

export const report = {
  output: "int8_report",
  width: 420,
  height: 420,
  hint: "Connect a timed sampler's latent and its timer, then run.",

  render(fresh, { replayed }) {
    // ComfyUI sends a cached node's output unchanged, so the report comes with its replayed form.
    const data = replayed ? { ...fresh, ...fresh.if_replayed } : fresh;
    // The run itself is last, after its baseline.
    const kind = (run) => (run === data.series.at(-1) ? "int8-measured" : "int8-baseline");
    const series = data.series.map((run) => ({ ...run, kind: kind(run) }));
    const judged = data.verdict?.length > 0;
    return {
      title: data.title,
      tone: data.doubtful ? "int8-warning" : judged ? "int8-ok" : "",
      label: data.label,
      body: [
        judged && verdict(data.verdict),
        caption(data.subtitle),
        ...data.notes.map(note),
        series.length > 0 && stepChart(series),
        series.length > 1 && legend(series.map((run) => [run.label, run.kind])),
        ...data.tables.map(table),
        copyButtons({ "Copy as Markdown": data.markdown, "Copy as JSON": data.json }),
      ],
    };
  },
};
