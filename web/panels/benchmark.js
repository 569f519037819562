import { caption, copyButtons, element, paragraph, table } from "../elements.js";

export const benchmark = {
  output: "int8_benchmark",
  width: 520,
  height: 340,
  hint: "Run to find out whether INT8 works on this card, how much faster it is, and which settings to choose.",

  render: (data) => ({
    title: data.title,
    tone: data.outcome === "faster" ? "int8-ok" : "int8-warning",
    body: [
      ...data.advice.map((text) => paragraph(text, "int8-advice")),
      // Above the tables, which make the node taller than a small screen.
      copyButtons({ "Copy as Markdown": data.markdown, "Copy as JSON": data.json }),
      caption(data.machine),
      ...data.tables.flatMap((shape) => [element("h4", {}, shape.title), table(shape)]),
      ...data.notes.map(caption),
    ],
  }),
};
