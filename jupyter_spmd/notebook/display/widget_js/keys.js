// Keyboard use.

// One stop for Tab, and the arrow keys within it.
export function roveWithArrows(container, selector, strides) {
  container.addEventListener("keydown", (event) => {
    const stride = { Home: -Infinity, End: Infinity, ...strides }[event.key];
    const items = [...container.querySelectorAll(selector)];
    if (stride === undefined || !items.length) return;
    const at = items.indexOf(event.target);
    items[at < 0 ? items.length - 1 : Math.max(0, Math.min(items.length - 1, at + stride))].focus();
    event.preventDefault();
  });
}

// Jupyter's shortcuts would take these keys. The others, such as Shift+Enter, go on working.
export function claimKeys(root, isOurs) {
  const claim = (event) => {
    if (!root.contains(event.target)) return;
    const plain = !(event.shiftKey || event.ctrlKey || event.metaKey || event.altKey);
    event.target.toggleAttribute("data-lm-suppress-shortcuts", plain && isOurs(event.key));
  };
  window.addEventListener("keydown", claim, true);
  return () => window.removeEventListener("keydown", claim, true);
}
