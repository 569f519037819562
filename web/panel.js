// The frame that every panel shares.
//
// A view has a size (`width`, `height`), a `hint` to show before there is data, the name of its live `event` or of its
// `output` key, and `render(data)`, which returns {title, tone, body}. With `roomBelow` it keeps its height.

import { element } from "./elements.js";

const MARGIN = 10;

export class Panel {
  constructor(node, view) {
    this.view = view;
    this.badge = element("span", { class: "int8-badge", title: "Not measured by the latest queued prompt." });
    // Vue nodes zoom the canvas on the wheel, unless the element under it has the focus and asks for it.
    this.content = element(
      "div",
      { class: "int8-content", tabindex: -1, "data-capture-wheel": "true" },
      element("p", { class: "int8-hint" }, view.hint),
    );
    const frame = element("div", { class: "int8-panel", "data-panel": view.event ?? view.output }, this.content);
    frame.style.minHeight = `${view.height}px`;

    const widget = node.addDOMWidget("int8_panel", "int8_panel", frame, {
      serialize: false, // keeps it out of the prompt
      margin: MARGIN,
      getMinHeight: () => view.height + 2 * MARGIN,
      getMaxHeight: () => (view.roomBelow ? view.height + 2 * MARGIN : Infinity),
    });
    widget.serialize = false; // and this, out of the saved workflow
    node.setSize([Math.max(node.size[0], view.width), node.computeSize()[1] + (view.roomBelow ?? 0)]);
  }

  show(data, label) {
    const { title, tone = "", body } = this.view.render(data);
    const heading = element("header", { class: tone }, element("strong", {}, title), this.badge);
    this.content.replaceChildren(heading, ...body.filter(Boolean));
    this.label(label);
  }

  label(text) {
    this.badge.textContent = text;
  }
}
