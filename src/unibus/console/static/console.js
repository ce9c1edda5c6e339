// The server renders every page. This keeps the parts marked data-live up to date, and adds keys.
"use strict";

const root = document.documentElement;
const one = (selector, within = document) => within.querySelector(selector);
const all = (selector, within = document) => [...within.querySelectorAll(selector)];

root.classList.add("script");

// Make `old` look like `fresh`, keeping its nodes, so that focus, ticks and open details survive.
function morph(old, fresh) {
  if (old.nodeType !== Node.ELEMENT_NODE) {
    if (old.nodeValue !== fresh.nodeValue) old.nodeValue = fresh.nodeValue;
    return;
  }
  if (old.isEqualNode(fresh)) return;
  for (const name of old.getAttributeNames()) {
    if (name !== "open" && !fresh.hasAttribute(name)) old.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) {
    if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  }
  const key = (node) => `${node.nodeName} ${node.getAttribute?.("id") ?? ""}`;
  const spare = new Map();
  for (const node of old.childNodes) {
    if (!spare.has(key(node))) spare.set(key(node), []);
    spare.get(key(node)).push(node);
  }
  const wanted = [...fresh.childNodes].map((node) => {
    const twin = spare.get(key(node))?.shift();
    if (twin) morph(twin, node);
    return twin ?? node;
  });
  for (const nodes of spare.values()) nodes.forEach((node) => node.remove());
  wanted.forEach((node, place) => {
    if (old.childNodes[place] !== node) old.insertBefore(node, old.childNodes[place] ?? null);
  });
}

function isHeld(region) {
  const selection = getSelection();
  if (!selection.isCollapsed && region.contains(selection.anchorNode)) return true;
  return "holds" in region.dataset && Boolean(one("#hold:checked") || one("[open]", region));
}

function show(page, asked) {
  const main = one("main"), fresh = one("main", page), focused = document.activeElement;
  if (one("[data-placeholder]")) {
    document.title = page.title;
    morph(main, fresh.cloneNode(true));
  }
  for (const region of all("[data-live]")) {
    const update = page.getElementById(region.id);
    if (update && (asked || !isHeld(region))) morph(region, update);
  }
  main.dataset.every = fresh.dataset.every;
  if (focused.isConnected && focused !== document.activeElement) {
    focused.focus({ preventScroll: true });
  }
}

let timer, latest = 0;

async function refresh(asked = false) {
  clearTimeout(timer);
  const number = ++latest;
  if (asked || !document.hidden) {
    let trouble = null, page;
    try {
      const live = one("main [data-live], [data-placeholder]");
      const response = await fetch(live ? location.href : one("#outage").dataset.source, {
        headers: { "X-Unibus-Poll": "1" },
        redirect: "manual",
        signal: AbortSignal.timeout(20000),
      });
      page = new DOMParser().parseFromString(await response.text(), "text/html");
      if (!one("#outage", page)) trouble = response.status >= 500 ? "offline" : "signed-out";
    } catch {
      trouble = "offline";
    }
    if (number !== latest) return;
    for (const id of ["offline", "signed-out"]) one(`#${id}`).hidden = id !== trouble;
    if (!trouble) show(page, asked);
  }
  timer = setTimeout(refresh, Number(one("main").dataset.every));
}

function filter(form) {
  const fields = [...new FormData(form)].filter(([, value]) => value);
  const query = new URLSearchParams(fields).toString();
  history.replaceState(null, "", location.pathname + (query && `?${query}`));
  clearTimeout(timer);
  latest++;
  timer = setTimeout(() => refresh(true), 150);
}

function onKey(event) {
  const typing = event.target.matches("textarea, input:not([type=checkbox], [type=radio])");
  if (typing || event.ctrlKey || event.metaKey || event.altKey) return;
  const rows = all("[data-row]"), row = event.target.closest("tr, li, details");
  const place = rows.findIndex((each) => row?.contains(each));
  if (event.key === "/" && one("[type=search]")) one("[type=search]").select();
  else if (event.key === "j") rows[place + 1]?.focus();
  else if (event.key === "k") rows[place - 1]?.focus();
  else if (event.key === "x" && row) one("[type=checkbox]", row)?.click();
  else return;
  event.preventDefault();
}

function switchTheme() {
  const dark = matchMedia("(prefers-color-scheme: dark)").matches;
  root.dataset.theme = (root.dataset.theme ?? (dark ? "dark" : "light")) === "dark" ? "light" : "dark";
  localStorage.setItem("unibus-theme", root.dataset.theme);
}

document.addEventListener("DOMContentLoaded", () => {
  if (!one("#outage")) return;
  one("#theme").addEventListener("click", switchTheme);
  document.addEventListener("keydown", onKey);
  document.addEventListener("visibilitychange", () => refresh());
  document.addEventListener("input", ({ target }) => {
    if (target.id === "all") all("[name=ref]").forEach((box) => (box.checked = target.checked));
    else if (target.name && target.form?.matches("[data-filter]")) filter(target.form);
  });
  timer = setTimeout(refresh, Number(one("main").dataset.every));
});

// Last, because a browser may deny the page its storage.
const theme = localStorage.getItem("unibus-theme");
if (theme) root.dataset.theme = theme;
