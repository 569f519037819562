// What the sidebar knows of the latest prompts, whichever workflow queued them.

export class Runs {
  #messages = new Map(); // the switch speaks when a prompt is queued, which may be long before it runs

  // `latest` is the last prompt that began, and `sampled` the last that gave a summary.
  constructor({ sampled = null } = {}) {
    this.latest = null;
    this.sampled = sampled;
  }

  queued(message) {
    this.#messages.set(message.prompt_id, message);
  }

  started(id) {
    if (this.latest?.id === id) return this.latest;
    this.latest = { id, status: "running", cached: [], summaries: [], switch: this.#messages.get(id) };
    if (this.sampled?.id === id) this.latest = this.sampled; // it went on through a reload
    this.#messages.delete(id);
    return this.latest;
  }

  summarized(data) {
    this.sampled = this.started(data.prompt_id);
    const { summaries } = this.sampled;
    const known = summaries.findIndex(({ node }) => node === data.node);
    summaries[known < 0 ? summaries.length : known] = data;
  }

  ended(id, status) {
    this.started(id).status = status;
  }

  // ComfyUI reports the end of a prompt only to the client that queued it.
  queueEmptied() {
    if (this.latest?.status === "running") this.latest.status = "ended";
  }

  // Of another client's prompt, the page may have heard nothing at all.
  lastWas(id) {
    if (id && id !== this.latest.id) this.latest = { id, status: "unseen", cached: [], summaries: [] };
  }
}

// The samplers that the switch serves and that gave no summary, by whether ComfyUI reused their results.
export function silentSamplers({ switch: message, summaries, cached }) {
  const heard = summaries.flatMap(({ samplers }) => samplers.map(({ node }) => String(node).split(".")[0]));
  const silent = (message?.served ?? []).filter((sampler) => !heard.includes(sampler));
  return Object.groupBy(silent, (sampler) => (cached.includes(sampler) ? "cached" : "unheard"));
}
