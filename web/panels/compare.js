import { caption, figures } from "../elements.js";

export const compare = {
  output: "int8_compare",
  width: 480,
  height: 104,
  // ComfyUI draws the picture below the panel. It needs room, and is what should grow with the node.
  roomBelow: 220,
  hint: "Connect two images or two latents, then run.",

  render: (data) => ({ title: "Difference", body: [figures(data.rows), caption(data.caption)] }),
};
