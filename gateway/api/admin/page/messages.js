// The page's messages as a request has them. A user's has its `pictures`, and a result has the `label` of its call.

export function asSent({ pictures = [], label: _, ...message }) {
  const parts = pictures.map(({ url }) => ({ type: "image_url", image_url: { url } }));
  return parts.length ? { ...message, content: [...parts, { type: "text", text: message.content }] } : message;
}

/** The error as plain data. Where it names a picture's place in the request, it then names the file. */
export function withFileName(error, messages) {
  const [place, at, part] = error.param?.match(/^messages\[(\d+)\]\.content\[(\d+)\]/) ?? [];
  const picture = place && messages[at]?.pictures?.[part];
  return { ...error, message: picture ? error.message.replace(error.param, () => picture.name) : error.message };
}
