// The table of the latest routing decisions.

import { bar, byId, html, keyedRows, setLongText, setState, setText } from "./dom.js";
import { explain, legsOf, missSummary, workerName } from "./explanation.js";
import { age, duration, percent, ratio, whole } from "./format.js";

const TONES = { waiting: "idle", running: "busy", done: "good", failed: "bad" };

const [rows, pause] = [byId("request-rows"), byId("pause-requests")];
const showRows = keyedRows(rows, requestRow);
const isPaused = () => pause.ariaPressed === "true";

/** `urls` has each worker's address by its id. */
export function showRequests(requests, urls) {
  if (isPaused()) return;
  // Retries and choices share their request's id.
  const seen = new Map();
  const entries = requests.toReversed().map((request) => {
    seen.set(request.request_id, (seen.get(request.request_id) ?? 0) + 1);
    return [`${seen.get(request.request_id)} ${request.request_id}`, request, urls];
  });
  showRows(entries.reverse());
  byId("no-requests").hidden = requests.length > 0;
}

function requestRow() {
  const id = html("button", { type: "button", class: "link code clipped", "aria-haspopup": "dialog" });
  const [model, worker] = [html("span", { class: "clipped" }), html("span", { class: "code clipped" })];
  const [state, cached, miss] = [html("span", { class: "state" }), bar(), html("td")];
  const [since, firstOutput, took, prompt] = Array.from({ length: 4 }, () => html("td", { class: "number" }));
  const cell = (child) => html("td", {}, child);
  const node = html(
    "tr",
    {},
    html("th", { scope: "row" }, id),
    ...[since, cell(model), cell(worker), cell(state), firstOutput, took, prompt, cell(cached.node), miss],
  );

  function update(request, urls) {
    const share = ratio(request.cached_tokens, request.prompt_tokens);
    const legs = legsOf(request);
    const answering = legs.at(-1);
    setLongText(id, request.request_id);
    id.onclick = () => explain(request, urls);
    setText(since, age(request.age_secs));
    setLongText(model, request.model);
    setLongText(worker, legs.map((leg) => workerName(leg.worker_id, urls)).join(" → "));
    setState(state, answering.state, TONES[answering.state]);
    setText(firstOutput, duration(answering.first_output_secs));
    setText(took, duration(answering.duration_secs));
    setText(prompt, whole(request.prompt_tokens));
    cached.update(share, percent(share));
    setText(miss, missSummary(request));
    miss.dataset.reason = request.reason ?? "";
  }

  return { node, update };
}

pause.addEventListener("click", () => (pause.ariaPressed = !isPaused()));
// Under traffic a row would be gone before the keyboard had reached it.
rows.addEventListener("focusin", (event) => {
  if (event.target.matches(":focus-visible")) pause.ariaPressed = true;
});
