import { caption, copyButtons, element, note, table } from "../elements.js";

export const benchmark = {
  output: "int8_benchmark",
  width: 520,
  height: 300,
  hint: "Run to time and check each attention backend on this machine.",

  render(data) {
    const [card, ...versions] = data.title.split(" | ");
    return {
      title: card,
      tone: data.passed ? "int8-ok" : "int8-warning",
      body: [
        caption(versions.join(", ")),
        ...data.tables.flatMap((shape) => [element("h4", {}, shape.title), table(shape)]),
        ...data.notes.map(data.passed ? caption : note),
        copyButtons({ "Copy as Markdown": data.markdown, "Copy as JSON": data.json }),
      ],
    };
  },
};
