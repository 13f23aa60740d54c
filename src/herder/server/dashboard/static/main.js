// Shows the view that the address names.

import { byId } from "./dom.js";
import { onKeysSaved } from "./keys.js";
import { refreshOverview } from "./overview.js";
import { loadModels } from "./playground.js";

function showView() {
  const view = location.hash === "#/playground" ? "playground" : "overview";
  for (const main of document.querySelectorAll("main")) main.hidden = main.id !== view;
  for (const link of document.querySelectorAll("nav a")) {
    link.ariaCurrent = link.hash === `#/${view}` ? "page" : null;
  }
  refresh();
}

function refresh() {
  refreshOverview();
  if (!byId("playground").hidden) loadModels();
}

addEventListener("hashchange", showView);
onKeysSaved(refresh);
showView();
