// A chat with any served model, through the same routes that clients use.

import { attachedImages, setAttachedImages } from "./attachments.js";
import { chatChunks } from "./chat-stream.js";
import { byId, setText, showIfAny } from "./dom.js";
import { fetchJson } from "./gateway.js";
import { askForKey } from "./keys.js";
import { Answer, clearTranscript, showQuestion } from "./transcript.js";

const [model, message, options] = [byId("model"), byId("message"), byId("options")];
let conversation = [];
let running = null;

export async function loadModels() {
  try {
    const { data } = await fetchJson("client", "v1/models");
    const chosen = model.value;
    model.replaceChildren(...data.map(({ id }) => new Option(id, id, false, id === chosen)));
    showIfAny(byId("chat-error"), data.length ? "" : "The gateway lists no model");
  } catch (error) {
    report(error);
  }
}

function report(error) {
  showIfAny(byId("chat-error"), error.message);
  if (error.needsKey && !byId("playground").hidden) askForKey("client", error.message);
}

function setRunning(controller) {
  running = controller;
  setText(byId("send"), running ? "Stop" : "Send");
}

function userMessage(text, images) {
  const pictures = images.map(({ url }) => ({ type: "image_url", image_url: { url } }));
  return { role: "user", content: images.length ? [...pictures, ...(text ? [{ type: "text", text }] : [])] : text };
}

function chatRequest(messages) {
  const system = byId("system").value.trim();
  const number = (id) => (byId(id).value === "" ? undefined : byId(id).valueAsNumber);
  return {
    model: model.value,
    messages: system ? [{ role: "system", content: system }, ...messages] : messages,
    temperature: number("temperature"),
    max_tokens: number("max-tokens"),
  };
}

async function ask() {
  if (!model.value) await loadModels();
  const [text, images, earlier] = [message.value.trim(), attachedImages(), conversation];
  if (running || !model.value || (!text && !images.length) || !options.reportValidity()) return;
  const asked = userMessage(text, images);
  const [question, answer] = [showQuestion(text, images), new Answer(model.value)];
  message.value = "";
  setAttachedImages([]);
  showIfAny(byId("chat-error"), "");
  setRunning(new AbortController());
  try {
    for await (const chunk of chatChunks(chatRequest([...earlier, asked]), running.signal)) answer.add(chunk);
    answer.end();
  } catch (error) {
    const stopped = running.signal.aborted;
    if (answer.begun) {
      answer.end(stopped ? "Stopped" : `Cut off: ${error.message}`);
    } else {
      // Nothing came of it, so it goes back to be edited or sent again.
      question.remove();
      answer.node.remove();
      message.value = [text, message.value].filter(Boolean).join("\n");
      setAttachedImages([...images, ...attachedImages()]);
      if (!stopped) report(error);
    }
  }
  if (answer.node.isConnected) earlier.push(asked, { role: "assistant", content: answer.text });
  setRunning(null);
}

byId("composer").addEventListener("submit", (event) => {
  event.preventDefault();
  if (running) running.abort();
  else ask();
});
message.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  ask();
});
byId("new-chat").addEventListener("click", () => {
  running?.abort();
  conversation = [];
  clearTranscript();
  message.focus();
});
