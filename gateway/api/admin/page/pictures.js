// The pictures that go with the next message: chosen, pasted or dropped. Each is {name, bytes, pixels, url}.

import { button, byId, fill, h } from "./dom.js";
import { allCards, chosenCard } from "./models.js";
import { setProblem } from "./problems.js";
import { count } from "./words.js";

const THUMBNAIL_PIXELS = 128;
const SIGNATURES = /^(?:.PNG|ÿØÿ|GIF8|RIFF.{4}WEBP)/s;
const TEXT_BYTES = 2 ** 16; // of a request's body, left for all but its pictures
const input = byId("picture-file");
let attached = [];
let earlierPictures;

const millions = (amount, round) => round(amount / 1e5) / 10;
const MEASURES = {
  bytes: (amount, round) => (amount < 1e5 ? `${round(amount / 1e3)} kB` : `${millions(amount, round)} MB`),
  pixels: (amount, round) => (amount < 1e5 ? count(amount, "pixel") : `${millions(amount, round)} megapixels`),
};

/** `earlier` gives the pictures of the chat so far, which every request carries again. */
export function startPictures(earlier) {
  earlierPictures = earlier;
  byId("add-picture").addEventListener("click", () => input.click());
  input.addEventListener("change", () => {
    attach([...input.files]);
    input.value = "";
  });
  byId("draft").addEventListener("paste", ({ clipboardData }) => {
    // A spreadsheet copies a picture of the cells beside their text.
    if (!clipboardData.types.includes("text/plain")) attach([...clipboardData.files]);
  });
  for (const type of ["dragover", "drop"]) {
    byId("try-view").addEventListener(type, (event) => {
      if (!event.dataTransfer.types.includes("Files")) return;
      event.preventDefault(); // or the browser would leave the page, to show the file
      if (type === "drop") attach([...event.dataTransfer.files]);
    });
  }
}

export const pictures = () => attached;

export function setPictures(list) {
  attached = list;
  const remove = (at) => {
    setPictures(attached.toSpliced(at, 1));
    setProblem("request", null);
    byId("draft").focus();
  };
  const remover = ({ name }, at) => button("×", () => remove(at), { "aria-label": `Remove ${name}` });
  fill(byId("pictures"), list.map((picture, at) => [thumbnail(picture), remover(picture, at)]));
  checkPictures();
}

/** False if the chosen model cannot be given the chat's pictures, and then the page says why. */
export function checkPictures() {
  const message = obstacle([...earlierPictures(), ...attached]);
  setProblem("pictures", message && { message });
  return !message;
}

function obstacle(all) {
  const [card, last] = [chosenCard(), all.at(-1)];
  if (!card || !last) return null;
  const remedy = attached.length ? "Remove it" : "Start a new chat";
  if (!card.images.max_count) {
    const seeing = allCards().find((each) => each.images.max_count);
    const other = seeing ? `, or choose ${seeing.id}` : "";
    return `${card.id} takes no pictures, so it cannot get ${last.name}. ${remedy}${other}.`;
  }
  const most = card.images.max_count;
  const excess = all.length > most ? [count(all.length, "picture"), most] : over(all, card);
  return excess && `With ${last.name}, this chat has ${excess[0]}, and ${card.id} takes ${excess[1]}. ${remedy}.`;
}

/** What they have and what is allowed, in words, if the pictures together are too large. */
function over(list, { images, max_body_bytes: body }) {
  const limits = { bytes: Math.min(images.max_bytes, ((body - TEXT_BYTES) * 3) / 4), pixels: images.max_pixels };
  for (const [measure, words] of Object.entries(MEASURES)) {
    const total = list.reduce((sum, picture) => sum + picture[measure], 0);
    if (total > limits[measure]) return [words(total, Math.ceil), words(limits[measure], Math.floor)];
  }
  return null;
}

async function attach(files) {
  const refusals = [];
  for (const file of files) {
    try {
      const picture = await read(file);
      setPictures([...attached, picture]);
    } catch (error) {
      refusals.push(`${file.name} ${error.message}`);
    }
  }
  setProblem("request", refusals.length ? { message: refusals.join(" ") } : null);
}

async function read(file) {
  const picture = { name: file.name, bytes: file.size, pixels: 0 };
  function requireRoom() {
    const excess = chosenCard() && over([picture], chosenCard());
    if (excess) throw new Error(`has ${excess[0]}, and the limit is ${excess[1]}. Scale it down, and attach it again.`);
  }
  const unreadable = () => {
    throw new Error("is not a picture that can be read. Save it as a PNG, JPEG, WebP or GIF file.");
  };
  // A browser reads more kinds than the gateway does.
  const start = await file.slice(0, 12).arrayBuffer().catch(unreadable);
  if (!SIGNATURES.test(String.fromCharCode(...new Uint8Array(start)))) unreadable();
  requireRoom();
  const bitmap = await createImageBitmap(file).catch(unreadable);
  picture.pixels = bitmap.width * bitmap.height;
  bitmap.close();
  requireRoom();
  return { ...picture, url: await dataUrl(file).catch(unreadable) };
}

function dataUrl(file) {
  return new Promise((resolve, reject) => {
    const reader = Object.assign(new FileReader(), { onload: () => resolve(reader.result), onerror: reject });
    reader.readAsDataURL(file);
  });
}

/** On a canvas, since the page's policy lets an <img> load only the gateway's own files. */
export function thumbnail({ name, url }) {
  const canvas = h("canvas", { role: "img", "aria-label": name, title: name });
  const bytes = Uint8Array.from(atob(url.slice(url.indexOf(",") + 1)), (character) => character.charCodeAt(0));
  createImageBitmap(new Blob([bytes]), { resizeHeight: THUMBNAIL_PIXELS }).then((bitmap) => {
    [canvas.width, canvas.height] = [bitmap.width, bitmap.height];
    canvas.getContext("2d").drawImage(bitmap, 0, 0);
  });
  return canvas;
}
