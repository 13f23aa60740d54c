// Turns the gateway's running totals into rates.

import { ratio, sum } from "./format.js";

// Tokens are counted when their request ends, so the rate between two polls would be all spikes.
const WINDOW_SECS = 10;
const MIN_WINDOW_SECS = 1;
// A longer silence means that the tab was hidden or the gateway away.
const MAX_GAP_SECS = 15;

export class Rates {
  #samples = [];

  /** The rates over the latest window. There are none just after a gap or a restart. */
  next(stats, time) {
    const last = this.#samples.at(-1);
    if (last && (time - last.time > MAX_GAP_SECS || hasFallen(last, stats))) this.#samples = [];
    this.#samples.push({ ...stats, time });
    while (time - this.#samples[1]?.time >= WINDOW_SECS) this.#samples.shift();
    const first = this.#samples[0];
    return time - first.time >= MIN_WINDOW_SECS ? between(first, this.#samples.at(-1)) : {};
  }
}

const hasFallen = (before, after) =>
  Object.keys(before.totals).some((name) => after.totals[name] < before.totals[name]) ||
  after.first_token_counts.length !== before.first_token_counts.length;

function between(before, after) {
  const secs = after.time - before.time;
  const gained = (name) => after.totals[name] - before.totals[name];
  const counts = after.first_token_counts.map((count, place) => count - before.first_token_counts[place]);
  const hitRate = ratio(gained("cached_tokens"), gained("prompt_tokens"));
  return {
    requests: gained("requests") / secs,
    failures: gained("failures") / secs,
    outputTokens: gained("output_tokens") / secs,
    hitRate: hitRate && Math.min(hitRate, 1),
    firstTokenMean: ratio(gained("first_token_secs"), sum(counts)),
    firstTokenP95: quantile(0.95, after.first_token_bounds, counts),
  };
}

/** Takes a bucket's values to be spread evenly over it, as Prometheus does. */
function quantile(share, bounds, counts) {
  let rank = share * sum(counts);
  if (rank <= 0) return null;
  for (const [place, bound] of bounds.entries()) {
    const lower = bounds[place - 1] ?? 0;
    if (rank <= counts[place]) return lower + ((bound - lower) * rank) / counts[place];
    rank -= counts[place];
  }
  return bounds.at(-1);
}
