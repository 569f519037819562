// Every result that the page has seen, filed under its prompt. Panels hold no state: they show what `view` returns.
//
// A result is {node, source, data, replayed}: `node` shows it, and it was made while `source` ran, which is the node
// itself or a sampler. A prompt's events can arrive before the page knows whose prompt it is, so nothing here assumes
// an order between `queued` and the rest.

const PER_WORKFLOW = 12;
const IN_ALL = 120;

function hash(text) {
  let value = 0;
  for (const character of text) value = (value * 65599 + character.codePointAt(0)) % 137438953447;
  return value;
}

// For each node, a number that changes with its inputs and with those of every node upstream, as its cache key does.
function signatures(nodes) {
  const known = {};
  function sign(id) {
    if (id in known || !nodes[id]) return known[id];
    known[id] = null; // the server refuses a cycle
    const inputs = Object.entries(nodes[id].inputs ?? {}).map(([name, value]) =>
      Array.isArray(value) ? [name, sign(value[0]), value[1]] : [name, value],
    );
    return (known[id] = hash(JSON.stringify([id, nodes[id].class_type, inputs])));
  }
  Object.keys(nodes).forEach(sign);
  return known;
}

// For each node, those that it feeds directly.
function consumers(nodes) {
  const found = {};
  for (const [id, { inputs = {} }] of Object.entries(nodes))
    for (const link of Object.values(inputs).filter(Array.isArray)) (found[link[0]] ??= []).push(id);
  return found;
}

// `awaited` says that the node is a part of the latest prompt.
function labelOf(prompt, latest, results, awaited) {
  const replayed = results.filter((result) => result.replayed).length;
  const watched = results.some((result) => result.live && !result.replayed);
  const stopped = prompt.status === "stopped";
  if (prompt !== latest && awaited && latest.status === "running") return "Running, earlier result";
  const isOld = prompt !== latest || replayed === results.length;
  if (isOld && awaited && latest.interrupted) return "Cancelled, earlier result";
  if (prompt !== latest || prompt.restored) return stopped && watched ? "Earlier run, partial" : "Earlier run";
  if (replayed === results.length) return stopped ? "Earlier run" : "Replayed";
  if (watched && prompt.status !== "done") return stopped ? "Partial" : "Running";
  return replayed ? "Partly replayed" : "";
}

export class Ledger {
  // `prompts` is what an earlier page left behind.
  constructor(prompts = []) {
    this.prompts = prompts;
    for (const prompt of prompts) prompt.restored = prompt.status === "done" || prompt.status === "stopped";
  }

  queued(id, workflow, nodes, errors) {
    const types = Object.fromEntries(Object.entries(nodes).map(([node, { class_type }]) => [node, class_type]));
    const prompt = Object.assign(this.#find(id), { workflow, types, signatures: signatures(nodes) });
    prompt.consumers = consumers(nodes);
    Object.assign(prompt.errors, errors);
    this.#replay(prompt);
  }

  started(id) {
    const prompt = this.#find(id);
    this.stopAll();
    prompt.status = "running";
    this.prompts = [...this.prompts.filter((other) => other !== prompt), prompt];
  }

  cached(id, nodes) {
    const prompt = Object.assign(this.#find(id), { cached: nodes });
    this.#replay(prompt);
  }

  // A node can drop out of the cache during a run. The event names no prompt, but the server runs one at a time.
  executing(node) {
    for (const prompt of this.running()) prompt.cached = prompt.cached.filter((id) => id !== node);
  }

  live(id, node, data) {
    const prompt = Object.assign(this.#find(id), { status: "running" });
    const source = (data.source ?? node).split(".")[0]; // a node that expands into others gives them ids like "5.0.0.1"
    this.#file(prompt, { node, source, data, live: true, replayed: false });
  }

  output(id, node, data) {
    const prompt = this.#find(id);
    this.#file(prompt, { node, source: node, data, live: false, replayed: prompt.cached.includes(node) });
  }

  ended(id, status, errors) {
    Object.assign(Object.assign(this.#find(id), { status }).errors, errors);
  }

  interrupted(id) {
    Object.assign(this.#find(id), { status: "stopped", interrupted: true });
  }

  // A new node can get the id of one that was removed, as after an undo. It has been in no prompt.
  added(workflow, ids) {
    for (const prompt of this.prompts.filter((each) => each.workflow === workflow))
      for (const id of ids) delete prompt.types[id];
  }

  running() {
    return this.prompts.filter((prompt) => prompt.status === "running");
  }

  stopAll() {
    for (const prompt of this.running()) prompt.status = "stopped";
  }

  // What a node shows. It has several `ids` if its subgraph is used more than once. `inputs()` gives its
  // widgets and links as text.
  view(workflow, ids, type, inputs) {
    const own = this.prompts.filter((prompt) => prompt.workflow === workflow);
    // An id can pass to a node of another type, as when the edits that gave it out are lost.
    const idsIn = (prompt) => ids.filter((id) => prompt?.types[id] === type);
    const last = own.at(-1);
    const [error] = idsIn(last).flatMap((id) => last.errors[id] ?? []);
    // An error stands for as long as the node is as it was when that was first shown.
    if (error && ((last.faulty ??= {})[ids[0]] ??= hash(inputs())) === hash(inputs())) return { error, results: [] };

    const begun = own.filter((prompt) => prompt.status !== "queued");
    const latest = begun.find((prompt) => prompt.status === "running") ?? begun.at(-1);
    const resultsIn = (prompt) => prompt.results.filter((result) => idsIn(prompt).includes(result.node));
    const prompt = begun.findLast((each) => resultsIn(each).length);
    if (!prompt) return { results: [], idle: latest?.status === "done" && idsIn(latest).length > 0 };
    const results = resultsIn(prompt);
    const fed = ids.flatMap((id) => prompt.consumers?.[id] ?? []);
    const downstream = prompt.results.filter((result) => fed.includes(result.node));
    const label = labelOf(prompt, latest, results, idsIn(latest).length > 0);
    return { results, downstream, label, running: prompt.status === "running" };
  }

  #find(id) {
    const known = this.prompts.find((each) => each.id === id);
    if (known) return known;
    this.#forgetOld();
    this.prompts.push({ id, status: "queued", signatures: {}, cached: [], results: [], errors: {} });
    return this.prompts.at(-1);
  }

  #file(prompt, result) {
    const others = prompt.results.filter(({ node, source }) => node !== result.node || source !== result.source);
    prompt.results = [...others, result];
  }

  // A cached sampler sends nothing, so its results are taken from the last prompt that had it with the same inputs.
  // They keep the order in which they were made, since a panel shows the newest.
  #replay(prompt) {
    const sent = prompt.results.map((result) => result.source);
    const silent = prompt.cached.filter((source) => source in prompt.signatures && !sent.includes(source));
    for (const { signatures, results } of this.prompts.filter((other) => other !== prompt))
      for (const result of results)
        if (silent.includes(result.source) && signatures[result.source] === prompt.signatures[result.source])
          this.#file(prompt, { ...result, replayed: true });
  }

  #forgetOld() {
    const begun = this.prompts.filter((prompt) => prompt.status !== "queued");
    const recent = Object.values(Object.groupBy(begun, (prompt) => prompt.workflow)).flatMap((own) =>
      own.slice(-PER_WORKFLOW),
    );
    const kept = new Set(begun.filter((prompt) => recent.includes(prompt)).slice(-IN_ALL));
    this.prompts = this.prompts.filter((prompt) => prompt.status === "queued" || kept.has(prompt));
  }
}
