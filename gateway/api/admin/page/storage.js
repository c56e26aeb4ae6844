// What lasts as long as the tab. A browser that blocks site data throws, and a value then lasts until a reload.

function withStorage(use) {
  try {
    return use(sessionStorage);
  } catch {
    return null;
  }
}

export const recall = (name) => withStorage((storage) => storage.getItem(name));

/** Gives whether it was kept. */
export const remember = (name, value) =>
  withStorage((storage) => {
    if (value) storage.setItem(name, value);
    else storage.removeItem(name);
    return true;
  });
