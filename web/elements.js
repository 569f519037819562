// Building blocks. Strings always become text nodes, never markup.

export function element(tag, attributes = {}, ...children) {
  const namespace = ["svg", "path"].includes(tag) ? "http://www.w3.org/2000/svg" : "http://www.w3.org/1999/xhtml";
  const made = document.createElementNS(namespace, tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children.filter((child) => child != null && child !== false));
  return made;
}

export const paragraph = (text, kind = "") => element("p", { class: kind }, text);

export const caption = (text) => text && paragraph(text, "int8-caption");

export const note = (text) => paragraph(text, "int8-note");

export function table({ columns, rows, highlight = [] }) {
  const line = (tag, cells, marked) =>
    element("tr", marked ? { class: "int8-marked" } : {}, ...cells.map((cell) => element(tag, {}, cell)));
  const body = rows.map((cells, index) => line("td", cells, highlight.includes(index)));
  return element("table", {}, columns && line("th", columns), ...body);
}

// A row of figures, each under its name.
export function figures(pairs) {
  const figure = ([name, value]) => element("div", {}, element("dt", {}, name), element("dd", {}, value));
  return element("dl", {}, ...pairs.map(figure));
}

// Each entry is a label and the CSS class of its swatch.
export function legend(entries) {
  const item = ([label, kind]) => element("span", {}, element("i", { class: kind }), label);
  return element("div", { class: "int8-legend" }, ...entries.map(item));
}

async function copy(text) {
  if (navigator.clipboard) return navigator.clipboard.writeText(text);
  // A ComfyUI opened over plain HTTP from another machine has no clipboard API.
  const area = element("textarea", { style: "position: fixed; opacity: 0" }, text);
  document.body.append(area);
  area.select();
  const copied = document.execCommand("copy");
  area.remove();
  if (!copied) throw new Error("The browser refused to copy.");
}

// One button for each label, which copies its text.
export function copyButtons(texts) {
  const buttons = Object.entries(texts).map(([label, text]) => {
    const button = element("button", { type: "button" }, label);
    button.addEventListener("click", async () => {
      button.textContent = await copy(text).then(
        () => "Copied",
        () => "Could not copy",
      );
      setTimeout(() => (button.textContent = label), 1200);
    });
    return button;
  });
  return element("footer", {}, ...buttons);
}
