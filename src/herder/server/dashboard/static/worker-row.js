// What the table says of one worker.

import { bar, html, setLongText, setState, setText, showIfAny } from "./dom.js";
import { percent, ratio, sum, whole } from "./format.js";

const TONES = { ready: "good", pending: "idle", draining: "warn" };
// Where the gateway, by default, takes a worker to be overloaded.
const FULL_CACHE = 0.8;

/** A worker of `GET /workers`, with its ranks' reports merged. */
export function summarized(worker) {
  const ranks = worker.engine_load.loads;
  const total = (field) => (ranks.length ? sum(ranks.map((rank) => rank[field])) : null);
  const state = worker.status === "ready" && worker.circuit_breaker === "open" ? "breaker_open" : worker.status;
  return {
    id: worker.id,
    url: worker.url,
    role: worker.worker_type,
    runtime: worker.runtime_type ?? "",
    models: worker.models.map((model) => model.id).join(", "),
    labels: Object.entries(worker.labels).map(([name, value]) => `${name}=${value}`).join("\n"),
    state: state.replaceAll("_", " "),
    tone: TONES[state] ?? "bad",
    problem: worker.last_error ?? "",
    load: worker.load,
    waiting: total("num_waiting_reqs"),
    cacheUse: ratio(total("token_usage"), ranks.length),
    // Engines that do not measure it report 0.
    hitRate: ratio(total("cache_hit_rate"), ranks.length) || null,
  };
}

export function workerRow(setDraining) {
  const [url, runtime] = [html("span", { class: "code clipped" }), html("span", { class: "quiet clipped" })];
  const [role, models] = [html("span", { class: "tag" }), html("span", { class: "clipped" })];
  const [state, problem] = [html("span", { class: "state" }), html("span", { class: "problem" })];
  const [waiting, hitRate] = [html("td", { class: "number" }), html("td", { class: "number" })];
  const [load, cacheUse] = [bar(), bar()];
  const button = html("button", { type: "button", class: "small" });
  const cell = (...children) => html("td", {}, ...children);
  const node = html(
    "tr",
    {},
    html("th", { scope: "row" }, url, " ", runtime),
    ...[cell(role), cell(models), cell(state, problem), cell(load.node), waiting, cell(cacheUse.node), hitRate],
    html("td", { class: "action" }, button),
  );

  function update(worker, highestLoad) {
    const draining = worker.state === "draining";
    setLongText(url, worker.url);
    setText(runtime, worker.runtime);
    runtime.title = worker.labels;
    setText(role, worker.role);
    setLongText(models, worker.models || "–");
    setState(state, worker.state, worker.tone);
    showIfAny(problem, worker.problem);
    problem.title = worker.problem;
    load.update(worker.load / highestLoad, whole(worker.load));
    setText(waiting, whole(worker.waiting));
    cacheUse.update(worker.cacheUse, percent(worker.cacheUse), worker.cacheUse >= FULL_CACHE ? "warn" : "");
    setText(hitRate, percent(worker.hitRate));
    setText(button, draining ? "Undrain" : "Drain");
    button.ariaLabel = `${button.textContent} ${worker.url}`;
    button.onclick = () => setDraining(worker, !draining);
  }

  return { node, update };
}
