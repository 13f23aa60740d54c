// Polls the gateway, one round at a time, and says when what is shown is no longer live.

import { byId, setState, setText, showIfAny } from "./dom.js";
import { whole } from "./format.js";
import { fetchJson } from "./gateway.js";
import { askForKey } from "./keys.js";
import { showRequests } from "./requests.js";
import { showTraffic } from "./traffic.js";
import { onDrained, showWorkers } from "./workers.js";

const POLL_MS = 2000;
// Listing a large fleet costs the gateway's event loop far more than its totals do.
const LISTS_MS_PER_WORKER = 10;
const RECENT_REQUESTS = 25;

const overview = byId("overview");
let timer;
let polling = false;
let wantedAgain = false;
let listsDue = 0;
let lastLive = null;

export function refreshOverview() {
  listsDue = 0;
  poll();
}

async function poll() {
  wantedAgain = polling;
  if (polling) return;
  clearTimeout(timer);
  if (document.hidden) return;
  polling = true;
  let locked = false;
  try {
    await load();
    showLive();
  } catch (error) {
    // A refused key would only be refused again, so polling waits for another.
    locked = error.needsKey;
    showOutage(error);
    if (locked && !overview.hidden && !wantedAgain) askForKey("admin", error.message);
  }
  polling = false;
  if (wantedAgain) refreshOverview();
  else if (!locked) timer = setTimeout(poll, POLL_MS);
}

async function load() {
  const stats = await fetchJson("admin", "ui/stats");
  showTraffic(stats);
  setText(byId("admission"), `${whole(stats.serving)} being served, ${whole(stats.queued)} queued`);
  if (overview.hidden || performance.now() < listsDue) return;
  const [{ workers }, { requests }] = await Promise.all([
    fetchJson("admin", "workers"),
    fetchJson("admin", `routing/requests?limit=${RECENT_REQUESTS}`),
  ]);
  showWorkers(workers);
  showRequests(requests, new Map(workers.map((worker) => [worker.id, worker.url])));
  listsDue = performance.now() + workers.length * LISTS_MS_PER_WORKER;
}

function showLive() {
  lastLive = new Date();
  setState(byId("connection"), "Live", "good");
  showIfAny(byId("outage"), "");
  overview.classList.remove("stale");
}

function showOutage(error) {
  const since = lastLive ? ` What you see is from ${lastLive.toLocaleTimeString()}.` : "";
  const next = error.needsKey ? "Enter an admin key under Keys." : "Trying again.";
  setState(byId("connection"), ...(error.needsKey ? ["Locked", "warn"] : ["Offline", "bad"]));
  showIfAny(byId("outage"), `${error.message}. ${next}${since}`);
  overview.classList.add("stale");
  listsDue = 0;
}

document.addEventListener("visibilitychange", refreshOverview);
onDrained(refreshOverview);
