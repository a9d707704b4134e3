/** Elements that hold the kernel's words as text, never as markup. */

export function element<Tag extends keyof HTMLElementTagNameMap>(
  tag: Tag,
  name: string,
  ...children: (Node | string)[]
): HTMLElementTagNameMap[Tag] {
  const node = document.createElement(tag);
  node.className = `jp-spmd-${name}`;
  node.append(...children);
  return node;
}

/** Leaves equal text alone, so that the user can select and copy it between updates. */
export function setText(node: HTMLElement, text: string): void {
  if (node.textContent !== text) node.textContent = text;
}

export function button(label: string, caption: string, onClick: () => void): HTMLButtonElement {
  const node = element("button", "button", label);
  node.title = caption;
  node.addEventListener("click", onClick);
  return node;
}
