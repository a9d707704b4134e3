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

export function plain(segments) {
  return segments.map(([text]) => text).join("");
}

export function picture(src, alt) {
  return Object.assign(element("img", "spmd-image"), { src, alt });
}
