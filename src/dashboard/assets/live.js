// @ts-check
// Refreshes a page by fetching it again and patching only the DOM nodes that differ, preserving the
// scroll position, focus, open sections and input values. Every page works without this script.

const MIN_POLL_INTERVAL_MS = 3000;
const MAX_POLL_INTERVAL_MS = 60_000;
/** A page that is slow to render is polled less often. */
const INTERVAL_TO_LATENCY_RATIO = 8;

/** @param {Node} node */
const getId = (node) => (node instanceof Element ? node.id : "");

/**
 * @param {Element} current
 * @param {Element} updated
 */
function patchAttributes(current, updated) {
  for (const name of new Set([...current.getAttributeNames(), ...updated.getAttributeNames()])) {
    const value = updated.getAttribute(name);
    if (name === "open" || value === current.getAttribute(name)) continue;
    if (value === null) current.removeAttribute(name);
    else current.setAttribute(name, value);
  }
}

/**
 * Matches children by ID, or by position if they have none.
 * @param {Node} current
 * @param {Node} updated
 */
function patchNode(current, updated) {
  if (current.isEqualNode(updated)) return;
  if (!(current instanceof Element && updated instanceof Element)) {
    current.nodeValue = updated.nodeValue;
    return;
  }
  if (current.hasAttribute("data-keep")) return;
  patchAttributes(current, updated);

  const unmatched = Map.groupBy(current.childNodes, (node) => `${node.nodeName}#${getId(node)}`);
  const children = [...updated.childNodes].map((child) => {
    const match = unmatched.get(`${child.nodeName}#${getId(child)}`)?.shift();
    if (match) patchNode(match, child);
    return match ?? child;
  });
  for (const removed of [...unmatched.values()].flat()) removed.remove();
  let next = current.firstChild;
  for (const child of children) {
    if (child === next) next = child.nextSibling;
    else current.insertBefore(child, next);
  }
}

/** @param {string} errorMessage Empty if the refresh succeeded. */
function showStatus(errorMessage) {
  const indicator = document.getElementById("live-status");
  const statusText = errorMessage ? `Not updating: ${errorMessage}` : "Live";
  if (!indicator || indicator.textContent === statusText) return;
  indicator.textContent = statusText;
  indicator.className = errorMessage ? "bad" : "good";
}

/** @param {Element} main */
async function refreshPage(main) {
  const response = await fetch(location.href, { headers: { "towpath-update": "1" } });
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  const updated = page.querySelector("main");
  if (!response.ok || !updated) {
    return page.querySelector("[role=alert] p, p[role=alert]")?.textContent ?? "reload the page";
  }
  const focused = document.activeElement;
  patchNode(main, updated);
  // Moving an element in the DOM removes its focus.
  if (focused instanceof HTMLElement) focused.focus({ preventScroll: true });
  return "";
}

/** @param {Element} main */
async function pollPage(main) {
  let intervalMs = MIN_POLL_INTERVAL_MS;
  while (main.hasAttribute("data-live")) {
    await new Promise((resolve) => setTimeout(resolve, intervalMs));
    if (document.hidden) continue;
    const startTime = performance.now();
    showStatus(await refreshPage(main).catch(() => "start the dashboard again"));
    const scaledLatencyMs = (performance.now() - startTime) * INTERVAL_TO_LATENCY_RATIO;
    intervalMs = Math.min(Math.max(scaledLatencyMs, MIN_POLL_INTERVAL_MS), MAX_POLL_INTERVAL_MS);
  }
  document.getElementById("live-status")?.replaceChildren();
}

// Computing a diff can take seconds, so show a loading indicator during navigation.
addEventListener("beforeunload", () => document.body.classList.add("loading"));
addEventListener("pageshow", () => document.body.classList.remove("loading"));

const liveMain = document.querySelector("main[data-live]");
if (liveMain) {
  showStatus("");
  void pollPage(liveMain);
}
