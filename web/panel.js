// The frame that every panel shares.
//
// A view has a size (`width`, `height`), a `hint` to show before there is data, the name of its live `event` or of its
// `output` key, and `render(data, {replayed, running, results, downstream})`, which returns {title, tone, body}.
// `downstream` has the results of the nodes that this one fed. Of several results the user chooses one, unless the view
// is `cumulative`: then it covers them all.

import { element, paragraph } from "./elements.js";

const MARGIN = 10;
const IDLE =
  "No figures: nothing was sampled with this node. Its sampler is not connected, has denoise 0, or came from " +
  "ComfyUI's cache, in which case a new seed samples again.";
const MEANINGS = {
  "Earlier run": "The latest run did not get to this node, so this is an older result.",
  "Earlier run, partial": "This is a part of an older run.",
  "Running, earlier result": "The run has not got to this node yet, so this is an older result.",
  "Cancelled, earlier result": "The run was cancelled before it got to this node, so this is an older result.",
  Replayed: "Nothing upstream changed, so ComfyUI reused this result from its cache.",
  "Partly replayed": "ComfyUI reused a part of this result from its cache.",
  Partial: "The run stopped, or the page lost sight of it, before its end.",
  Running: "The run has not ended.",
};

const areSame = (a = [], b = []) => a.length === b.length && a.every((result, index) => result === b[index]);
const isSame = (a, b) =>
  ["error", "idle", "label", "running"].every((key) => a[key] === b[key]) &&
  ["results", "downstream"].every((key) => areSame(a[key], b[key]));

const nameOf = ({ live, source }) => `${live ? "Sampler" : "Node"} #${source}`;

export class Panel {
  constructor(node, view) {
    this.view = view;
    // Vue nodes zoom the canvas on the wheel, unless the element under it has the focus and asks for it.
    this.content = element("div", { class: "int8-content", tabindex: -1, "data-capture-wheel": "true" });
    this.frame = element("div", { class: "int8-panel", "data-panel": view.event ?? view.output }, this.content);
    this.frame.style.minHeight = `${view.height}px`;
    this.show({ results: [] });

    const widget = node.addDOMWidget("int8_panel", "int8_panel", this.frame, {
      serialize: false, // keeps it out of the prompt
      hideOnZoom: false,
      margin: MARGIN,
      getMinHeight: () => view.height + 2 * MARGIN,
    });
    widget.serialize = false; // and this, out of the saved workflow
    node.setSize([Math.max(node.size[0], view.width), node.computeSize()[1]]);
    // ComfyUI's own preview knows nothing of workflows or of old results. Each renderer has its own switch.
    if (view.drawsImages) Object.assign(node, { hideOutputImages: true, onDrawBackground() {} });
  }

  // Undo and a change of tab build the node anew, and Vue nodes may go on showing the panel of the one before.
  takeOver(id) {
    if (this.frame.isConnected) return;
    document.querySelector(`.lg-node[data-node-id="${CSS.escape(id)}"] .int8-panel`)?.replaceWith(this.frame);
  }

  show(state) {
    if (this.state && isSame(this.state, state)) return;
    this.state = state;
    this.chosen = null;
    this.#draw();
  }

  #draw() {
    const { error, idle, label = "", running, results, downstream } = this.state;
    if (error) return this.#fill({ title: "Could not run", tone: "int8-warning", body: [paragraph(error)] }, "");
    if (!results.length) return this.content.replaceChildren(paragraph(idle ? IDLE : this.view.hint, "int8-hint"));

    const newest = results.findLast((result) => !result.replayed) ?? results.at(-1);
    const instances = [...new Set(results.map((result) => result.node))];
    const choices = this.view.cumulative
      ? instances.map((id) => (id === newest.node ? newest : results.findLast((result) => result.node === id)))
      : results;
    const shown = choices.find((result) => result.source === this.chosen) ?? newest;
    const drawn = this.view.render(shown.data, {
      replayed: shown.replayed,
      running: running && shown === newest,
      results: results.filter((result) => result.node === shown.node),
      downstream,
    });
    const body = [choices.length > 1 && this.#chooser(choices, shown), ...drawn.body];
    this.#fill({ ...drawn, body }, label || (drawn.label ?? ""));
  }

  #chooser(choices, shown) {
    const buttons = choices.map((result) => {
      const text = nameOf(result) + (result.replayed ? ", replayed" : "");
      const button = element("button", { type: "button", "aria-pressed": result === shown }, text);
      button.addEventListener("click", () => {
        this.chosen = result.source;
        this.#draw();
      });
      return button;
    });
    return element("nav", {}, ...buttons);
  }

  #fill({ title, tone = "", body }, label) {
    const badge = element("span", { class: "int8-badge", title: MEANINGS[label] ?? "" }, label);
    const light = /earlier/i.test(label) ? "" : tone;
    const heading = element("header", { class: light }, element("strong", {}, title), badge);
    this.content.replaceChildren(heading, ...body.filter(Boolean));
  }
}
