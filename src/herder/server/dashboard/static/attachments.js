// The images of the message that is being written: chosen, pasted or dropped.

import { byId, html, showIfAny } from "./dom.js";

const MAX_IMAGES = 8;
const MAX_MEGABYTES = 10;

const [chat, files] = [byId("chat"), byId("files")];
let images = [];

export const attachedImages = () => images;

export function setAttachedImages(chosen) {
  images = chosen;
  byId("attachments").replaceChildren(...images.map(thumbnail));
}

function thumbnail(image) {
  const remove = html("button", { type: "button", "aria-label": `Remove ${image.name}` }, "×");
  remove.addEventListener("click", () => {
    setAttachedImages(images.filter((other) => other !== image));
    byId("message").focus();
  });
  return html("li", {}, html("img", { src: image.url, alt: image.name }), remove);
}

async function attach(chosen) {
  showIfAny(byId("chat-error"), "");
  try {
    for (const file of chosen) {
      if (!file.type.startsWith("image/")) throw new Error(`${file.name} is not an image`);
      if (file.size > MAX_MEGABYTES * 1e6) throw new Error(`${file.name} is larger than ${MAX_MEGABYTES} MB`);
      const url = await dataUrl(file);
      if (images.length >= MAX_IMAGES) throw new Error(`A message takes at most ${MAX_IMAGES} images`);
      setAttachedImages([...images, { name: file.name, url }]);
    }
  } catch (error) {
    showIfAny(byId("chat-error"), error.message);
  }
}

const dataUrl = (file) =>
  new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(new Error(`${file.name} cannot be read`));
    reader.readAsDataURL(file);
  });

function attachTransferred(event) {
  const transferred = [...(event.clipboardData ?? event.dataTransfer).files];
  if (!transferred.length) return;
  event.preventDefault();
  attach(transferred);
}

byId("attach").addEventListener("click", () => files.click());
files.addEventListener("change", () => {
  attach([...files.files]);
  files.value = "";
});
chat.addEventListener("paste", attachTransferred);
chat.addEventListener("drop", attachTransferred);
chat.addEventListener("dragover", (event) => event.preventDefault());
