import { copyButtons, element, note, table } from "../elements.js";

export const benchmark = {
  output: "int8_benchmark",
  width: 520,
  height: 300,
  hint: "Run to time and check each attention backend on this machine.",

  render(data) {
    return {
      title: data.title,
      tone: data.passed ? "int8-ok" : "int8-warning",
      body: [
        ...data.tables.flatMap((shape) => [element("h4", {}, shape.title), table(shape)]),
        ...data.notes.map(note),
        copyButtons({ "Copy as Markdown": data.markdown, "Copy as JSON": data.json }),
      ],
    };
  },
};
