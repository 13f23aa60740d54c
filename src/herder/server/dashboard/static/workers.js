// The table of workers. It draws one page, so that a large fleet costs no more to show than a small one.

import { byId, html, keyedList, keyedRows, setText, showIfAny } from "./dom.js";
import { whole } from "./format.js";
import { send } from "./gateway.js";
import { summarized, workerRow } from "./worker-row.js";

const PAGE_SIZE = 20;
// Keeps one open request from filling its bar.
const LEAST_LOAD_SCALE = 8;
const ROLES = ["regular", "encode", "prefill", "decode"];
const TROUBLE = ["bad", "warn", "idle", "good"];
const ORDERS = {
  role: (worker) => ROLES.indexOf(worker.role),
  trouble: (worker) => TROUBLE.indexOf(worker.tone),
  load: (worker) => -worker.load,
  cache: (worker) => -(worker.cacheUse ?? -1),
};

const [filter, order] = [byId("worker-filter"), byId("worker-order")];
const showRows = keyedRows(byId("worker-rows"), () => workerRow(setDraining));
const showRoles = keyedList(byId("roles"), roleButton);
const byAddress = new Intl.Collator("en", { numeric: true });
let fleet = [];
let chosenRole = null;
let page = 0;

export function showWorkers(workers) {
  fleet = workers.map(summarized).sort((one, other) => byAddress.compare(one.url, other.url));
  draw();
}

export const onDrained = (listener) => byId("workers").addEventListener("drained", listener);

function draw() {
  const roles = ROLES.map((role) => [role, role, fleet.filter((worker) => worker.role === role)]);
  showRoles(roles.filter(([, role, workers]) => workers.length || role === chosenRole));

  const rank = ORDERS[order.value];
  const matching = fleet.filter(matcher()).sort((one, other) => rank(one) - rank(other));
  const pages = Math.ceil(matching.length / PAGE_SIZE);
  page = Math.max(0, Math.min(page, pages - 1));
  const first = page * PAGE_SIZE;
  const shown = matching.slice(first, first + PAGE_SIZE);
  const highestLoad = fleet.reduce((highest, worker) => Math.max(highest, worker.load), LEAST_LOAD_SCALE);
  showRows(shown.map((worker) => [worker.id, worker, highestLoad]));

  const absence = fleet.length ? "No worker matches." : "No workers yet. Add one with --worker-urls or POST /workers.";
  showIfAny(byId("no-workers"), shown.length ? "" : absence);
  byId("worker-pages").hidden = pages < 2;
  setText(byId("worker-range"), `${whole(first + 1)}–${whole(first + shown.length)} of ${whole(matching.length)}`);
  byId("previous-workers").ariaDisabled = page === 0;
  byId("next-workers").ariaDisabled = page === pages - 1;
}

function matcher() {
  const words = filter.value.toLowerCase().split(/\s+/);
  return ({ id, url, role, runtime, models, labels, state }) => {
    const text = [id, url, role, runtime, models, labels, state].join(" ").toLowerCase();
    return (!chosenRole || role === chosenRole) && words.every((word) => text.includes(word));
  };
}

function turnTo(number) {
  page = number;
  draw();
}

function roleButton() {
  const node = html("button", { type: "button", class: "small state" });
  function update(role, workers) {
    const ready = workers.filter((worker) => worker.tone === "good").length;
    setText(node, `${role} ${whole(ready)}/${whole(workers.length)} ready`);
    node.dataset.tone = ready === 0 ? "bad" : ready < workers.length ? "warn" : "good";
    node.ariaPressed = role === chosenRole;
    node.onclick = () => {
      chosenRole = role === chosenRole ? null : role;
      turnTo(0);
    };
  }
  return { node, update };
}

async function setDraining(worker, draining) {
  try {
    await send("admin", `workers/${encodeURIComponent(worker.id)}/drain`, { method: draining ? "POST" : "DELETE" });
    showIfAny(byId("drain-error"), "");
    byId("workers").dispatchEvent(new Event("drained"));
  } catch (error) {
    showIfAny(byId("drain-error"), `Could not ${draining ? "drain" : "undrain"} ${worker.url}: ${error.message}`);
  }
}

filter.addEventListener("input", () => turnTo(0));
order.addEventListener("change", () => turnTo(0));
byId("previous-workers").addEventListener("click", () => turnTo(page - 1));
byId("next-workers").addEventListener("click", () => turnTo(page + 1));
