// The four plots, and the last minutes that they show.

import { byId } from "./dom.js";
import { duration, percent, rate } from "./format.js";
import { plot } from "./plot.js";
import { Rates } from "./rates.js";

const MAX_MINUTES = 5;

const plots = [
  plot("Throughput", rate, { outputTokens: "output tokens/s" }),
  plot("Requests", rate, { requests: "per second", failures: "failed" }),
  plot("Time to first token", duration, { firstTokenMean: "mean", firstTokenP95: "p95" }),
  plot("Cache hit rate", percent, { hitRate: "of prompt tokens" }, 1),
];
const rates = new Rates();
let points = [];

export function showTraffic(stats) {
  const time = performance.now() / 1000;
  points = points.filter((point) => time - point.time <= MAX_MINUTES * 60);
  points.push({ time, ...rates.next(stats, time) });
  const minutes = Math.max(1, Math.ceil((time - points[0].time) / 60));
  for (const { update } of plots) update(points, minutes);
}

byId("traffic").append(...plots.map(({ node }) => node));
