import { api } from "../../../scripts/api.js";
import { caption, element, figures } from "../elements.js";

// The file holds the three pictures side by side, and each figure shows its third.
function pictures({ image, aspect, labels }) {
  const href = api.apiURL(`/view?${new URLSearchParams(image)}`);
  const third = (label, index) =>
    element(
      "figure",
      {},
      element("figcaption", {}, label),
      element(
        "div",
        {},
        element("img", { src: href, alt: label, draggable: false, style: `--third: ${index}; --aspect: ${aspect}` }),
      ),
    );
  return element(
    "a",
    { class: "int8-pictures", href, target: "_blank", title: "Open at full size" },
    ...labels.map(third),
  );
}

export const compare = {
  output: "int8_compare",
  width: 520,
  height: 290,
  drawsImages: true,
  hint: "Connect two images or two latents, then run.",

  render: (data) => ({ title: data.title, body: [figures(data.rows), pictures(data), caption(data.caption)] }),
};
