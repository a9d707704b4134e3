// A scrolling pane that stays at its end as it grows, until the user goes back to read.

import { element } from "./dom.js";

const GESTURE_MS = 700;

export class Pane {
  constructor(node, content, onResume) {
    this.node = node;
    this.following = true;
    this.resume = element("button", "spmd-resume", "↓ Latest");
    this.resume.onclick = () => {
      window.getSelection().removeAllRanges();
      this.following = true;
      node.focus({ preventScroll: true });
      onResume();
    };
    node.append(this.resume);
    node.tabIndex = 0;

    // The browser scrolls too, as when rows go, and that must not end the following.
    let gestureUntil = 0;
    const gesture = () => (gestureUntil = performance.now() + GESTURE_MS);
    for (const type of ["wheel", "keydown", "touchmove"]) {
      node.addEventListener(type, gesture, { passive: true });
    }
    // On a busy page the scroll that a wheel causes can come later than any such time.
    const leaveTheEnd = ({ deltaY }) => {
      if (deltaY < 0 && node.scrollHeight > node.clientHeight) this.setFollowing(false, onResume);
    };
    node.addEventListener("wheel", leaveTheEnd, { passive: true });
    node.addEventListener("pointerdown", (event) => {
      if (event.target !== node) return;
      gestureUntil = Infinity; // on the scroll bar
      window.addEventListener("pointerup", gesture, { once: true });
    });
    node.addEventListener("scroll", () => {
      if (performance.now() < gestureUntil) this.setFollowing(this.isAtEnd(), onResume);
    });
    node.addEventListener("click", ({ target }) => {
      const expanded = target.getAttribute("aria-expanded");
      if (expanded) this.setFollowing(expanded === "false", onResume);
    });
    this.observer = new ResizeObserver(() => this.follow());
    this.observer.observe(content);
    this.observer.observe(node);
  }

  isAtEnd() {
    return this.node.scrollHeight - this.node.scrollTop - this.node.clientHeight < 24;
  }

  setFollowing(following, onResume) {
    const resumed = following && !this.following;
    this.following = following;
    if (resumed) onResume();
    else this.follow();
  }

  // While this holds, what is shown should not be taken away.
  get isBeingRead() {
    const selection = window.getSelection();
    return !this.following || (!selection.isCollapsed && this.node.contains(selection.anchorNode));
  }

  follow() {
    this.resume.hidden = !this.isBeingRead || this.node.scrollHeight <= this.node.clientHeight;
    if (!this.isBeingRead) this.node.scrollTop = this.node.scrollHeight;
  }

  dispose() {
    this.observer.disconnect();
  }
}
