// Calls to the gateway that served the page.

import { keyOf } from "./keys.js";

const ROOT = new URL("../..", import.meta.url);
const TIMEOUT_MS = 10_000;

export class GatewayError extends Error {
  /** The status is 0 if there was no answer. */
  constructor(message, status = 0) {
    super(message);
    this.status = status;
  }

  get needsKey() {
    return this.status === 401 || this.status === 403;
  }
}

/** The worker routes give an error as a string, and all others as an object. */
export const messageOf = (error) => (typeof error === "string" ? error : error?.message);

/** Each kind of key goes only to its own routes: one that the gateway does not check may reach a worker. */
export async function send(kind, path, { method = "GET", body, signal = AbortSignal.timeout(TIMEOUT_MS) } = {}) {
  const headers = {};
  if (keyOf(kind)) headers.authorization = `Bearer ${keyOf(kind)}`;
  if (body) headers["content-type"] = "application/json";
  const options = { method, headers, signal, body: body && JSON.stringify(body), cache: "no-store" };
  const reply = await fetch(new URL(path, ROOT), options).catch(() => {
    throw new GatewayError("The gateway does not answer");
  });
  if (reply.ok) return reply;
  const refusal = await reply.json().catch(() => null);
  throw new GatewayError(messageOf(refusal?.error) || `The gateway answered ${reply.status}`, reply.status);
}

export async function fetchJson(kind, path, options) {
  const reply = await send(kind, path, options);
  return reply.json().catch(() => {
    throw new GatewayError("The gateway's answer was cut off, or is not JSON");
  });
}
