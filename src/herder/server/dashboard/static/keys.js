// The admin key and the client key, and the dialog that asks for them.

import { byId, showIfAny } from "./dom.js";

const KINDS = ["admin", "client"];
const [dialog, form] = [byId("keys"), byId("keys-form")];
const slot = (kind) => `herder-${kind}-key`;

export const keyOf = (kind) => sessionStorage.getItem(slot(kind)) ?? "";

export const onKeysSaved = (listener) => form.addEventListener("submit", listener);

export function askForKey(kind, reason = "") {
  if (dialog.open) return;
  for (const each of KINDS) form.elements[each].value = keyOf(each);
  showIfAny(byId("keys-reason"), reason);
  dialog.showModal();
  form.elements[kind].focus();
  form.elements[kind].select();
}

onKeysSaved((event) => {
  event.preventDefault();
  for (const kind of KINDS) {
    const key = form.elements[kind].value.trim();
    if (key) sessionStorage.setItem(slot(kind), key);
    else sessionStorage.removeItem(slot(kind));
  }
  dialog.close();
});
byId("cancel-keys").addEventListener("click", () => dialog.close());
byId("open-keys").addEventListener("click", () => askForKey("admin"));
