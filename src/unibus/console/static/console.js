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

// The address names the reading that this viewer has, so that nobody else's can replace it.
function pin() {
  const address = new URL(location), { asOf } = one("main").dataset;
  if (!asOf || address.searchParams.get("as_of") === asOf) return;
  address.searchParams.set("as_of", asOf);
  history.replaceState(null, "", address);
}

// A draft outlasts a reload, a failed request and its dead letter, until it is sent or cancelled.
function drafts(use) {
  try {
    return use(sessionStorage);
  } catch {
    return null; // A browser may deny the page its storage.
  }
}

function restoreDraft() {
  const sent = one("[data-sent]"), editor = one("[data-draft]");
  if (sent) drafts((kept) => kept.removeItem(sent.dataset.sent));
  const draft = editor && drafts((kept) => kept.getItem(editor.dataset.draft));
  if (draft === null) return;
  if (editor.value !== draft) editor.value = draft;
  editor.parentNode.hidden = false;
}

function countTicks() {
  if (!one("#all")) return;
  const ticked = all("[name=ref]:checked").length, every = all("[name=ref]").length;
  one("#all").checked = ticked === every;
  one("#all").indeterminate = ticked > 0 && ticked < every;
  one("#ticked").value = ticked ? `, ${ticked} selected` : "";
}

function tick(checked) {
  all("[name=ref]").forEach((box) => (box.checked = checked));
}

// The style hides what the error has made untrue, and leaves what the viewer has typed.
function showFailure(page, status) {
  const text = all("main .card > :is(h1, p)", page).map((part) => part.textContent).join(". ");
  if (one("#failed").textContent !== text) one("#failed").textContent = text;
  one("#failed").hidden = false;
  one("main").dataset.failed = status;
  morph(one("#outage"), one("#outage", page));
}

function show(page, status, asked) {
  const main = one("main"), fresh = one("main", page), focused = document.activeElement;
  if (one("[data-placeholder]")) {
    document.title = page.title;
    morph(main, fresh.cloneNode(true));
  } else if (status >= 400) return showFailure(page, status);
  else if (one("[data-placeholder]", page)) return;
  one("#failed").hidden = true;
  delete main.dataset.failed;
  for (const region of all("[data-live]")) {
    const update = page.getElementById(region.id);
    if (update && (asked || !isHeld(region))) morph(region, update);
  }
  main.dataset.every = fresh.dataset.every;
  main.dataset.asOf = fresh.dataset.asOf;
  if (asked) tick(false);
  pin();
  countTicks();
  restoreDraft();
  if (focused.isConnected && focused !== document.activeElement) {
    focused.focus({ preventScroll: true });
  }
}

let timer, latest = 0;

async function refresh(asked = false) {
  clearTimeout(timer);
  const number = ++latest;
  // A tail listens only while it is asked for.
  if (asked || !document.hidden || one("#tail")) {
    let trouble = null, page, status;
    try {
      const live = one("main [data-live], [data-placeholder]");
      const response = await fetch(live ? location.href : one("#outage").dataset.source, {
        headers: { "X-Unibus-Poll": "1" },
        redirect: "manual",
        signal: AbortSignal.timeout(20000),
      });
      status = response.status;
      page = new DOMParser().parseFromString(await response.text(), "text/html");
      if (!one("#outage", page)) trouble = response.status >= 500 ? "offline" : "signed-out";
    } catch {
      trouble = "offline";
    }
    if (number !== latest) return;
    for (const id of ["offline", "signed-out"]) one(`#${id}`).hidden = id !== trouble;
    if (!trouble) show(page, status, asked);
  }
  timer = setTimeout(refresh, Number(one("main").dataset.every));
}

function filter(form) {
  const fields = [...new FormData(form)].filter(([, value]) => value);
  const query = new URLSearchParams(fields).toString();
  history.replaceState(null, "", location.pathname + (query && `?${query}`));
  pin();
  clearTimeout(timer);
  latest++;
  timer = setTimeout(() => refresh(true), 150);
}

function onClick(event) {
  const control = event.target.closest("button, .button");
  if (!control || control.id === "theme") return;
  // The second click of a double click may land on the next page.
  if (event.detail > 1 || control.ariaDisabled === "true") event.preventDefault();
  else if (control.dataset.discards) drafts((kept) => kept.removeItem(control.dataset.discards));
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
  document.addEventListener("click", onClick);
  document.addEventListener("visibilitychange", () => refresh());
  document.addEventListener("input", ({ target }) => {
    if (target.id === "all") tick(target.checked);
    else if (target.dataset.draft) drafts((kept) => kept.setItem(target.dataset.draft, target.value));
    else if (target.name && target.form?.matches("[data-filter]")) filter(target.form);
    countTicks();
  });
  pin();
  restoreDraft();
  timer = setTimeout(refresh, Number(one("main").dataset.every));
});

// Last, because a browser may deny the page its storage.
const theme = localStorage.getItem("unibus-theme");
if (theme) root.dataset.theme = theme;
