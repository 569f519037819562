import { api } from "../../../scripts/api.js";
import { caption, element, figures, note, paragraph } from "../elements.js";

const GONE = "The pictures were in ComfyUI's temp folder, which a restart empties. Run again to see them.";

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
  const link = element(
    "a",
    { class: "int8-pictures", href, target: "_blank", title: "Open at full size" },
    ...labels.map(third),
  );
  link.querySelector("img").addEventListener("error", () => link.replaceWith(note(GONE)));
  return link;
}

export const compare = {
  output: "int8_compare",
  width: 520,
  height: 340,
  drawsImages: true,
  hint: "Connect two images or two latents, then run.",

  render: (data) => ({
    title: data.title,
    body: [
      paragraph(data.meaning, "int8-advice"),
      pictures(data),
      caption(data.caption),
      figures(data.rows),
      caption(data.key),
    ],
  }),
};
