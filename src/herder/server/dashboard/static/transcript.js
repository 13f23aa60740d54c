// The conversation as it is shown.

import { byId, html } from "./dom.js";
import { counted, duration, whole } from "./format.js";

const FOLLOW_PIXELS = 48;
const EARLY_ENDS = { length: "Cut off at the token limit", content_filter: "Cut off by a content filter" };

const transcript = byId("transcript");

export const clearTranscript = () => transcript.replaceChildren();

export function showQuestion(text, images) {
  const pictures = images.map((image) => html("img", { src: image.url, alt: image.name }));
  const node = html("article", { class: "question", "aria-label": "You" }, ...pictures, html("p", {}, text));
  transcript.append(node);
  transcript.scrollTop = transcript.scrollHeight;
  return node;
}

/** Follows the end of the conversation, unless the reader has scrolled away from it. */
function following(change) {
  const atEnd = transcript.scrollHeight - transcript.scrollTop - transcript.clientHeight < FOLLOW_PIXELS;
  change();
  if (atEnd) transcript.scrollTop = transcript.scrollHeight;
}

export class Answer {
  #text = new Text();
  #reasoning = new Text();
  #thoughts = html("details", { hidden: "", open: "" }, html("summary", {}, "Reasoning"), html("p", {}, this.#reasoning));
  #started = performance.now();
  #firstSecs = null;
  #finishReason = null;
  #usage = null;

  constructor(model) {
    const parts = [html("h3", {}, model), this.#thoughts, html("p", { class: "text" }, this.#text)];
    this.node = html("article", { class: "answer", "aria-busy": "true" }, ...parts);
    following(() => transcript.append(this.node));
  }

  get text() {
    return this.#text.data;
  }

  get begun() {
    return this.#firstSecs !== null;
  }

  add(chunk) {
    const { delta, finish_reason: finishReason } = chunk.choices?.[0] ?? {};
    const [text, reasoning] = [delta?.content ?? delta?.refusal, delta?.reasoning_content ?? delta?.reasoning];
    this.#finishReason = finishReason ?? this.#finishReason;
    this.#usage = chunk.usage ?? this.#usage;
    if (!text && !reasoning) return;
    this.#firstSecs ??= this.#elapsedSecs();
    following(() => {
      this.#text.appendData(text ?? "");
      this.#reasoning.appendData(reasoning ?? "");
      this.#thoughts.hidden = !this.#reasoning.length;
    });
  }

  /** `interruption` says why, if the stream did not reach its end. */
  end(interruption) {
    const flaw = interruption ?? (this.#finishReason ? EARLY_ENDS[this.#finishReason] : "Cut off with no reason given");
    const usage = this.#usage;
    const cached = usage?.prompt_tokens_details?.cached_tokens;
    const figures = [
      this.begun && `first token in ${duration(this.#firstSecs)}`,
      usage && `${counted(usage.completion_tokens, "token")} in ${duration(this.#elapsedSecs())}`,
      usage && `prompt of ${whole(usage.prompt_tokens)}${cached ? `, ${whole(cached)} cached` : ""}`,
    ];
    following(() => {
      if (flaw) this.node.append(html("p", { class: "flaw" }, flaw));
      this.node.append(html("footer", { class: "quiet" }, figures.filter(Boolean).join(" · ")));
      this.node.ariaBusy = false;
    });
  }

  #elapsedSecs() {
    return (performance.now() - this.#started) / 1000;
  }
}
