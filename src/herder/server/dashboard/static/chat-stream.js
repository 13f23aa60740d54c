// One streamed chat completion.

import { GatewayError, messageOf, send } from "./gateway.js";

const MAX_SILENCE_MINUTES = 5;
const MAX_LINE_LENGTH = 2 ** 22;

/** Yields the chunks. It throws unless the stream comes to its proper end. */
export async function* chatChunks(request, stopSignal) {
  const ended = new AbortController();
  const signal = AbortSignal.any([stopSignal, ended.signal]);
  const body = { ...request, stream: true, stream_options: { include_usage: true } };

  async function inTime(promise) {
    let timer;
    const silence = new Promise((_, reject) => {
      const error = new GatewayError(`The gateway sent nothing for ${MAX_SILENCE_MINUTES} minutes`);
      timer = setTimeout(reject, MAX_SILENCE_MINUTES * 60_000, error);
    });
    return Promise.race([promise, silence]).finally(() => clearTimeout(timer));
  }

  try {
    const reply = await inTime(send("client", "v1/chat/completions", { method: "POST", body, signal }));
    const reader = reply.body.pipeThrough(new TextDecoderStream()).getReader();
    let unfinished = "";
    let complete = false;
    // Reading on past the end marker lets the connection be used again.
    while (true) {
      const { done, value } = await inTime(reader.read().catch(() => ({ done: true })));
      if (done && complete) return;
      if (done) throw new GatewayError("The connection ended before the answer did");
      const lines = (unfinished + value).split("\n");
      unfinished = lines.pop();
      if (unfinished.length > MAX_LINE_LENGTH) throw new GatewayError("The stream has an overlong event");
      for (const data of lines.filter((line) => line.startsWith("data:")).map((line) => line.slice(5).trim())) {
        if (data === "[DONE]") complete = true;
        else if (data) yield parsed(data);
      }
    }
  } finally {
    ended.abort();
  }
}

function parsed(data) {
  const chunk = JSON.parse(data);
  if (chunk.error) throw new GatewayError(messageOf(chunk.error) || "The worker failed");
  return chunk;
}
