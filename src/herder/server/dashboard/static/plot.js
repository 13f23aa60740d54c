// A line plot under its latest figures. Pointing at it shows the figures of that moment.

import { html, setText, svg } from "./dom.js";
import { age } from "./format.js";

const SIZE = 100;

/** `labels` names each field of a point that is drawn. Without `ceiling`, the scale follows the data. */
export function plot(title, format, labels, ceiling) {
  const series = Object.entries(labels).map(([field, label]) => {
    const value = html("b", {}, format(null));
    const [area, line] = [svg("path", { class: "area" }), svg("path", { class: "line" })];
    return { field, value, area, line, reading: html("span", { "data-field": field }, value, ` ${label}`) };
  });
  const cursor = svg("path", { class: "cursor" });
  const canvas = svg(
    "svg",
    { viewBox: `0 0 ${SIZE} ${SIZE}`, preserveAspectRatio: "none", "aria-hidden": "true" },
    svg("path", { class: "grid", d: [0, SIZE / 2, SIZE].map((y) => `M0 ${y}H${SIZE}`).join("") }),
    ...series.map(({ field, area, line }) => svg("g", { "data-field": field }, area, line)),
    cursor,
  );
  const [scale, start, end] = [html("span", { class: "scale" }), html("span"), html("span")];
  let placed = [];
  let pointer = null;

  function update(points, minutes) {
    const now = points.at(-1).time;
    const highest = Math.max(...points.flatMap((point) => series.map(({ field }) => point[field] ?? 0)));
    const top = ceiling ?? roundedUp(highest);
    placed = points.map((point) => ({ ...point, x: SIZE * (1 - (now - point.time) / (minutes * 60)) }));
    for (const { field, area, line } of series) {
      const runs = unbrokenRuns(placed, field);
      const through = (run) => run.map((point) => `${point.x} ${SIZE * (1 - point[field] / top)}`).join("L");
      line.setAttribute("d", runs.map((run) => `M${through(run)}h0`).join(""));
      area.setAttribute("d", runs.map((run) => `M${through(run)}V${SIZE}H${run[0].x}Z`).join(""));
    }
    setText(scale, format(top));
    setText(start, `${minutes} min ago`);
    showReadings();
  }

  function showReadings() {
    const latest = placed.at(-1);
    if (!latest) return;
    const distance = (point) => Math.abs(point.x - (pointer ?? SIZE));
    const shown = placed.reduce((best, point) => (distance(point) < distance(best) ? point : best));
    for (const { field, value } of series) setText(value, format(shown[field]));
    cursor.setAttribute("d", pointer === null ? "" : `M${shown.x} 0V${SIZE}`);
    setText(end, shown === latest ? "now" : `figures of ${age(latest.time - shown.time)} ago`);
  }

  canvas.addEventListener("pointermove", (event) => {
    const { left, width } = canvas.getBoundingClientRect();
    pointer = (SIZE * (event.clientX - left)) / width;
    showReadings();
  });
  canvas.addEventListener("pointerleave", () => {
    pointer = null;
    showReadings();
  });

  const node = html(
    "figure",
    { class: "card plot" },
    html("figcaption", {}, title),
    html("p", { class: "readings" }, ...series.map(({ reading }) => reading)),
    scale,
    canvas,
    html("p", { class: "axis" }, start, end),
  );
  return { node, update };
}

/** A line is not drawn across moments that have no figure. */
function unbrokenRuns(points, field) {
  const runs = [[]];
  for (const point of points) {
    if (Number.isFinite(point[field])) runs.at(-1).push(point);
    else runs.push([]);
  }
  return runs.filter((run) => run.length);
}

function roundedUp(value) {
  if (value <= 0) return 1;
  const power = 10 ** Math.floor(Math.log10(value));
  return power * ([1, 1.5, 2, 3, 4, 6, 8].find((step) => step * power >= value) ?? 10);
}
