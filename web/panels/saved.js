import { caption } from "../elements.js";

export const saved = {
  output: "int8_saved",
  width: 300,
  height: 64,
  hint: "After a run, this names the file.",

  render: ({ title, text, saved }) => ({ title, tone: saved ? "int8-ok" : "int8-warning", body: [caption(text)] }),
};
