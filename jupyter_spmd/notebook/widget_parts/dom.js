// Building the page. What ranks print enters it only as text nodes.

export function element(tag, className, ...children) {
  const node = document.createElement(tag);
  node.className = className;
  node.append(...children);
  return node;
}

export function styled(segments) {
  return segments.map(([text, style]) => {
    const span = element("span", "", text);
    span.style.cssText = style;
    return span;
  });
}

// Rebuilds a part only if its content has changed, which keeps selections and open details.
export function fill(part, content, build) {
  const signature = JSON.stringify(content);
  if (part.signature !== signature) part.replaceChildren(...build(content));
  part.signature = signature;
}

// A pane stays at its end as it grows, unless the user has scrolled away from there.
export function followTheEnd(pane, content) {
  let following = true;
  let top = 0;
  pane.addEventListener("scroll", () => {
    const atEnd = pane.scrollHeight - pane.scrollTop - pane.clientHeight < 8;
    following = atEnd || (following && pane.scrollTop >= top);
    top = pane.scrollTop;
  });
  pane.addEventListener("click", (event) => {
    if (event.target.getAttribute("aria-expanded") === "true") following = false;
  });
  const follow = () => following && (pane.scrollTop = pane.scrollHeight);
  const observer = new ResizeObserver(follow);
  observer.observe(content);
  pane.tabIndex = 0;
  return { follow, stop: () => observer.disconnect() };
}
