// Building and updating the page. A string only ever becomes a text node.

export const byId = (id) => document.getElementById(id);

export const html = (tag, attributes, ...children) => filled(document.createElement(tag), attributes, children);

export const svg = (tag, attributes, ...children) =>
  filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

function filled(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes ?? {})) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

/** Leaves equal text alone, so that a selection survives and a screen reader does not repeat it. */
export function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

/** For text that may be cut short by an ellipsis. */
export function setLongText(node, text) {
  setText(node, text);
  node.title = text;
}

export function showIfAny(node, text) {
  setText(node, text);
  node.hidden = !text;
}

export function setState(node, text, tone) {
  setText(node, text);
  node.dataset.tone = tone;
}

export function bar() {
  const [fill, label] = [html("span"), html("span")];
  return {
    node: html("span", { class: "bar" }, html("span", { class: "track" }, fill), label),
    update(share, text, tone = "") {
      fill.style.width = `${100 * Math.min(share ?? 0, 1)}%`;
      fill.dataset.tone = tone;
      setText(label, text);
    },
  };
}

/** Keeps one child for each key and updates it in place, so that focus survives a refresh. */
export function keyedList(parent, create) {
  let views = new Map();
  return (entries) => {
    const kept = new Map(entries.map(([key]) => [key, views.get(key) ?? create()]));
    const focused = document.activeElement;
    for (const [key, view] of views) if (!kept.has(key)) view.node.remove();
    entries.forEach(([key, ...values], place) => {
      const { node, update } = kept.get(key);
      update(...values);
      if (parent.children[place] !== node) parent.insertBefore(node, parent.children[place] ?? null);
    });
    if (focused !== document.activeElement && parent.contains(focused)) focused.focus({ preventScroll: true });
    views = kept;
  };
}

/** A narrow screen has no room for a table's head, so each cell carries its column's name. */
export function keyedRows(body, create) {
  const names = [...body.closest("table").tHead.rows[0].cells].map((cell) => cell.textContent);
  return keyedList(body, () => {
    const row = create();
    names.forEach((name, place) => (row.node.cells[place].dataset.column = name));
    return row;
  });
}
