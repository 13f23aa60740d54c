// The dialog that says why a request went where it did, and why it missed the cache.

import { byId, html, setText } from "./dom.js";
import { counted, duration, whole } from "./format.js";

const MAX_CANDIDATES = 10;
const REASONS = {
  new: "never sent before",
  changed: "after a change to an earlier request of the conversation",
  evicted: "sent before, but no available worker has them",
  moved: "on another worker, which was passed over",
};

export const workerName = (id, urls) => urls.get(id) ?? id;
export const legsOf = (request) => (request.decode ? [request, request.decode] : [request]);

export function missSummary({ reason, changed_at: change }) {
  if (reason === "changed" && change) return `changed at ${change.part} ${change.index}`;
  return reason ?? "–";
}

export function explain(request, urls) {
  const { changed_at: change, decode } = request;
  const legs = legsOf(request);
  const answering = legs.at(-1);
  const facts = [
    ["Model", request.model],
    [decode ? "Prefill" : "Worker", workerName(request.worker_id, urls)],
    ["Policy", `${request.policy}, with the ${request.index} index`],
    ...(decode ? [["Decode", `${workerName(decode.worker_id, urls)}, by ${decode.policy}`]] : []),
    ["State", answering.state],
    ["First output", duration(answering.first_output_secs)],
    ["Duration", duration(answering.duration_secs)],
    ["Prompt", counted(request.prompt_tokens, "token")],
    ["Cached", `${whole(request.cached_tokens)} (${whole(request.expected_cached_tokens)} expected)`],
    ...Object.entries(request.missed_tokens).map(([reason, tokens]) => [
      `Missed: ${reason}`,
      `${counted(tokens, "token")}, ${REASONS[reason]}`,
    ]),
    ...(change ? [["First change", `${change.part} ${change.index}, since ${change.since_request}`]] : []),
  ];
  setText(byId("explanation-title"), request.request_id);
  byId("explanation-body").replaceChildren(
    html("dl", {}, ...facts.flatMap(([name, value]) => [html("dt", {}, name), html("dd", {}, value)])),
    ...legs.map((leg) => html("div", { class: "scroller" }, candidateTable(leg, urls))),
  );
  byId("explanation").showModal();
}

function candidateTable({ candidates, worker_id: chosen }, urls) {
  const rank = (candidate) => (candidate.worker_id === chosen ? -Number.MAX_VALUE : (candidate.score ?? Infinity));
  const best = candidates.toSorted((one, other) => rank(one) - rank(other) || 0).slice(0, MAX_CANDIDATES);
  const numbers = (tag, texts) => texts.map((text) => html(tag, { class: "number" }, text));
  const rows = best.map(({ worker_id: id, cached_tokens: cached, load, score }) => {
    const mark = id === chosen ? html("span", { class: "tag" }, "chosen") : "";
    const name = html("th", { scope: "row" }, html("span", { class: "code" }, workerName(id, urls)), " ", mark);
    return html("tr", {}, name, ...numbers("td", [cached, load, score].map(whole)));
  });
  const title = best.length < candidates.length ? `Best ${best.length} of ${whole(candidates.length)}` : "Candidate";
  const head = html("tr", {}, html("th", {}, title), ...numbers("th", ["Cached", "Load", "Score (lowest wins)"]));
  return html("table", {}, html("thead", {}, head), html("tbody", {}, ...rows));
}

byId("close-explanation").addEventListener("click", () => byId("explanation").close());
