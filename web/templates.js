// ComfyUI zooms out until a template fits, and then draws no text. Ours open at the view that they were saved with.

import { app } from "../../scripts/app.js";

let view = null;

app.registerExtension({
  name: "int8_attention.templates",

  beforeConfigureGraph({ extra }) {
    view = extra?.int8_template ? structuredClone(extra.ds) : null;
    delete extra?.int8_template; // from here on it is the user's workflow
  },

  afterConfigureGraph() {
    if (!view) return;
    const { scale, offset } = view;
    // Newer front ends fit the view in the next frame.
    requestAnimationFrame(() =>
      requestAnimationFrame(() => {
        Object.assign(app.canvas.ds, { scale, offset });
        app.canvas.setDirty(true, true);
      }),
    );
  },
});
