// Names of classes and files only ever become text nodes.
export const $ = (id) => document.getElementById(id);
export const counted = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;

export function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

// Give `parent` a child for each item. One whose item is unchanged stays, with its focus and picture.
export function fill(parent, items, make) {
  const old = new Map([...parent.children].map((child) => [child.item, child]));
  const children = items.map((item) => {
    const text = JSON.stringify(item);
    return old.get(text) ?? Object.assign(make(item), { item: text });
  });
  const kept = new Set(children);
  for (const child of [...parent.children]) if (!kept.has(child)) child.remove();
  children.forEach((child, index) => {
    if (parent.children[index] !== child) parent.insertBefore(child, parent.children[index] ?? null);
  });
  return children;
}
